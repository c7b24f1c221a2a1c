"""The backward pass and the optimizer step under FSDP2.

The large models are sharded, trained or frozen. Adapters and a script's own modules stay whole on every rank, as under
DDP. Checkpoints hold the gathered state in the ordinary format, so they move freely between all set-ups.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_optimizer_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn import Module, Parameter
from torch.nn.utils import get_total_norm

from steadytrain.core.console import say
from steadytrain.core.engine.ddp import Engine, Losses, TrainedModels
from steadytrain.core.engine.exchange import average_gradients, broadcast_from_first_rank
from steadytrain.core.engine.fsdp_config import FsdpConfig
from steadytrain.core.engine.optimizer import optimized_parameters
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.engine.shards import ShardedModels
from steadytrain.core.errors import CallOrderError, InputError
from steadytrain.core.models.precision import loss_scaler
from steadytrain.core.models.weights import Weights
from steadytrain.core.options.shared import AdapterOptions, RunOptions

QUANTIZING_OPTIONS = ("bnb_quantization_config_path", "quantize_base")
WHOLE_ON_THE_FIRST_RANK = StateDictOptions(full_state_dict=True, cpu_offload=True)


def resolve_fsdp_config(config: FsdpConfig, accelerator: Accelerator, options: RunOptions) -> dict[str, Any]:
    """Refuse the flags that do not work under FSDP2, and return the options that its config sets."""
    if not options.CAN_SHARD:
        raise InputError("This trainer does not run under FSDP2. Launch it with plain data parallelism or DeepSpeed.")
    for name in QUANTIZING_OPTIONS:
        if getattr(options, name, None):
            raise InputError(f"{options.flag(name)} does not work under FSDP2, which shards the model instead.")
    if not isinstance(options, AdapterOptions):
        if options.use_8bit_adam:
            raise InputError("--use_8bit_adam does not work under FSDP2, which shards float32 moments instead.")
        if options.optimizer.lower() != "adamw":
            raise InputError(f"--optimizer {options.optimizer}: under FSDP2, only AdamW can train a whole model.")
    if accelerator.state.dynamo_plugin.fullgraph:
        raise InputError("dynamo_use_fullgraph does not work under FSDP2, which gathers weights between graphs.")
    if not config.activation_checkpointing or options.gradient_checkpointing:
        return {}
    say("fsdp_activation_checkpointing switches --gradient_checkpointing on.")
    return {"gradient_checkpointing": True}


def unsharded_parameters(weights: Weights, large: list[Module]) -> set[Parameter]:
    """Return those of the small models, and of an adapted large one the adapter and whatever else is trained."""
    whole = {item for model in weights.models.values() if model not in large for item in model.parameters()}
    for model in large:
        if adapter := {item for name, item in model.named_parameters() if ".lora_" in name}:
            whole |= adapter | {item for item in model.parameters() if item.requires_grad}
    return whole


class FsdpEngine(Engine):
    """Each rank steps on its own rows of the sharded parameters, and on all of the others."""

    is_sharded = True

    def __init__(
        self,
        accelerator: Accelerator,
        models: TrainedModels,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float,
        weights: Weights,
        runtime: Runtime,
    ) -> None:
        assert runtime.fsdp is not None
        if not (large := runtime.take_models_to_shard()):
            raise CallOrderError(
                "FSDP2 has nothing to shard. In place of `model.to(run.device)`, hand each large model to "
                "`run.runtime.place(model)`."
            )
        self.module, self.optimizer, self.max_grad_norm = models, optimizer, max_grad_norm
        self._ranks, self._scaler = runtime.ranks, loss_scaler(accelerator)

        saved = {*optimized_parameters(optimizer), *weights.saved_parameters(), *weights.extra_tensors().values()}
        averages, whole = weights.averages(), unsharded_parameters(weights, large)
        self._saved_models = [model for model in large if saved.intersection(model.parameters()) - whole]
        self.sharded = ShardedModels(large, runtime.fsdp, runtime.ranks, runtime.device, whole)

        for group in optimizer.param_groups:
            group["params"] = [self.optimized(item) for item in group["params"]]
        self.parameters = optimized_parameters(optimizer)
        self._split = [item for item in self.parameters if isinstance(item, DTensor)]
        self._whole = [item for item in self.parameters if not isinstance(item, DTensor)]
        self.has_whole_parameters = not self._split
        if self._split and not isinstance(optimizer, torch.optim.AdamW):
            raise InputError(f"Under FSDP2, only AdamW can train a whole model, not {type(optimizer).__name__}.")
        # The loss scaler takes an optimizer, and fails on one that has parameters of both kinds.
        self._by_kind = [torch.optim.SGD(kind) for kind in (self._split, self._whole) if kind]

        broadcast_from_first_rank(self._whole)
        for item in self._split:
            item.register_hook(_refuse_direct_use)
        self._averaged = {ema: [self.optimized(item) for item in ema.parameters.values()] for ema in averages}
        for ema, parameters in self._averaged.items():
            # An EMA works on plain tensors, which can rest in the host's pinned memory.
            views = [Parameter(_local(item.detach()), item.requires_grad) for item in parameters]
            values = [_local(_split_like(*pair)) for pair in zip(parameters, ema.tensors().values(), strict=True)]
            ema.follow(views, values, self._copied_in)

    def backward(self, compute: Callable[[], Losses], share: float, is_last: bool) -> Losses:
        """FSDP exchanges gradients with every micro-batch: to wait for the last, each rank would hold them whole."""
        with self._ranks.together(), self.in_lockstep():
            losses = self.module(compute)
        # Both exchanges take the mean over ranks, and the shares ask for the sum.
        self._scaler.scale(losses["loss"].float() * (share * self._ranks.count)).backward()
        if is_last:
            average_gradients(self._whole, self._ranks)
        return losses

    def step(self, rates: list[float]) -> float:
        self.sharded.reshard()
        # So one operator takes both kinds of parameter. torch then warns of each whole one that has a single element.
        with implicit_replication(), warnings.catch_warnings(action="ignore", category=UserWarning):
            return super().step(rates)

    def gradients(self) -> list[Tensor | None]:
        return [None if gradient is None else _local(gradient) for gradient in super().gradients()]

    def optimized(self, parameter: Parameter) -> Parameter:
        return self.sharded.shards.get(parameter, parameter)

    def in_lockstep(self, check_for_stop: Callable[[], None] = lambda: None) -> contextlib.AbstractContextManager[None]:
        return self.sharded.in_lockstep(check_for_stop)

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        """The first rank's models hold their gathered weights, on the host, so that any `save` can read them."""
        if not self._saved_models:
            yield
            return
        whole = {shard: Parameter(value, shard.requires_grad) for shard, value in self._gather_weights().items()}
        with contextlib.ExitStack() as undo:
            for ema, parameters in self._averaged.items():
                with ema.applied():
                    averages = self._gather_weights()
                if self._ranks.is_main:
                    views, own = list(ema.parameters.values()), list(ema.tensors().values())
                    undo.callback(ema.follow, views, own, self._copied_in)
                    values = [averages.get(*pair) for pair in zip(parameters, own, strict=True)]
                    ema.follow([whole.get(item, item) for item in parameters], values)
            for module in (module for model in self._saved_models for module in model.modules()):
                for name, item in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                    undo.callback(module.register_parameter, name, item)
                    module.register_parameter(name, whole.get(item, item))
            yield

    def optimizer_state(self) -> dict[str, Any]:
        state = super().optimizer_state()
        if not (self._split and state["state"]):  # torch would take a step of its own to fill an empty state
            return state
        named: Any = get_optimizer_state_dict(self.module, self.optimizer, options=WHOLE_ON_THE_FIRST_RANK)
        names = enumerate(name for group in named.get("param_groups", ()) for name in group["params"])
        return state | {"state": {place: named["state"][name] for place, name in names if name in named["state"]}}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        """torch's `set_optimizer_state_dict` would count a step for the parameters that have not yet taken one."""
        moments = {
            place: {key: _split_like(self.parameters[place], value) for key, value in entry.items()}
            for place, entry in state["state"].items()
        }
        super().load_optimizer_state(state | {"state": moments})

    def _gather_weights(self) -> dict[Parameter, Any]:
        """Give the first rank the whole value of each sharded parameter that is saved, and the others nothing."""
        whole: dict[Parameter, Any] = {}
        for model in self._saved_models:
            if values := get_model_state_dict(model, options=WHOLE_ON_THE_FIRST_RANK):
                shards = ((name, item) for name, item in model.named_parameters() if isinstance(item, DTensor))
                whole |= {item: values[name.replace("_orig_mod.", "")] for name, item in shards}
        return whole

    @contextlib.contextmanager
    def _copied_in(self, parameters: Iterable[Tensor], values: Iterable[Tensor]) -> Iterator[None]:
        """Write the values into the parameters' own memory for a while, as that is where FSDP reads them."""
        targets = [parameter.data for parameter in parameters]
        originals = [target.to("cpu", copy=True) for target in targets]

        def write(sources: Iterable[Tensor]) -> None:
            self.sharded.reshard()
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)

        try:
            write(values)
            yield
        finally:
            write(originals)

    def _unscaled_norm(self) -> Tensor:
        norms = []
        for kind in self._by_kind:
            self._scaler.unscale_(kind)
            norm = get_total_norm([item.grad for item in optimized_parameters(kind) if item.grad is not None])
            norms.append((norm.full_tensor() if isinstance(norm, DTensor) else norm).item())
        return torch.tensor(math.hypot(*norms))


def _refuse_direct_use(_: Tensor) -> NoReturn:
    raise CallOrderError(
        "The loss reads a weight of a sharded model, of which each rank has only some rows. Under FSDP2, only call "
        "the model, or keep that layer whole with fsdp_ignored_modules."
    )


def _split_like(parameter: Tensor, whole: Any) -> Any:
    """Keep this rank's rows of a tensor that all ranks have, if its parameter is sharded."""
    if not isinstance(parameter, DTensor) or not whole.dim():
        return whole
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
