"""The backward pass and the optimizer step under FSDP2.

The large models are sharded, trained or frozen. Adapters and a script's own modules stay whole on every rank, as under
DDP. Checkpoints hold the gathered state in the ordinary format, so they move freely between all set-ups.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn import Module, Parameter

from steadytrain.core.console import say
from steadytrain.core.engine.ddp import Engine, Losses, TrainedModels
from steadytrain.core.engine.fsdp_config import FsdpConfig
from steadytrain.core.engine.optimizer import optimized_parameters
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.engine.shards import ShardedModels
from steadytrain.core.errors import CallOrderError, InputError
from steadytrain.core.models.weights import Weights
from steadytrain.core.options.shared import AdapterOptions, RunOptions

QUANTIZING_OPTIONS = ("bnb_quantization_config_path", "quantize_base")


def settle_fsdp_config(config: FsdpConfig, accelerator: Accelerator, options: RunOptions) -> dict[str, Any]:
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
        self.accelerator, self.module, self.optimizer, self.max_grad_norm = (
            accelerator,
            models,
            optimizer,
            max_grad_norm,
        )
        self.parameters, self._ranks = optimized_parameters(optimizer), runtime.ranks
        self._scaler = ShardedGradScaler(runtime.device.type, enabled=accelerator.mixed_precision == "fp16")
        self._is_our_pass = False

        saved = {*self.parameters, *weights.saved_parameters(), *weights.extra_tensors().values()}
        self._averages = weights.averages()
        self.sharded = ShardedModels(
            large, runtime.fsdp, runtime.ranks, runtime.device, unsharded_parameters(weights, large)
        )
        shards = self.sharded.shards
        self._saved = [item for item in shards if item in saved]
        self._split = [item for item in self.parameters if item in shards]
        self._whole = [item for item in self.parameters if item not in shards]
        if self._split and not isinstance(optimizer, torch.optim.AdamW):
            raise InputError(f"Under FSDP2, only AdamW can train a whole model, not {type(optimizer).__name__}.")

        if self._whole:
            _exchange_as_one([item.data for item in self._whole], lambda flat: torch.distributed.broadcast(flat, src=0))
        for item in self._split:
            for form in (item, shards[item]):
                form.register_hook(_refuse_direct_use)
            shards[item].register_post_accumulate_grad_hook(self._check_gradient_source)
        for ema in self._averages:
            ema.hold(self.sharded.own_rows(ema.pairs()))
            if not shards.keys().isdisjoint(ema.parameters.values()):
                ema.on_swap = self.sharded.release

    def backward(self, compute: Callable[[], Losses], share: float, is_last: bool) -> Losses:
        """FSDP exchanges gradients with every micro-batch: to wait for the last, each rank would hold them whole."""
        with self.sharded.in_step():
            losses = self.module(compute)
        self._is_our_pass = True
        # Both exchanges take the mean over ranks, and the shares ask for the sum.
        self._scaler.scale(losses["loss"].float() * (share * self._ranks.count)).backward()
        self._is_our_pass = False
        if is_last:
            self._average_whole_gradients()
            for item in self._split:
                gradient = self.sharded.shards[item].grad
                item.grad = None if gradient is None else gradient.to_local()
        return losses

    def step(self, rates: list[float]) -> float:
        self.sharded.release()
        return super().step(rates)

    def clear_gradients(self) -> None:
        super().clear_gradients()
        for item in self._split:
            self.sharded.shards[item].grad = None

    def apart(self, check_for_stop: Callable[[], None] = lambda: None) -> contextlib.AbstractContextManager[None]:
        return self.sharded.apart(check_for_stop)

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        with contextlib.ExitStack() as joined:
            joined.enter_context(self.sharded.joined(self._saved))
            for ema in self._averages:
                joined.enter_context(ema.showing(self.sharded.all_rows(ema.pairs())))
            yield

    def optimizer_state(self) -> dict[str, Any]:
        return self._with_moments(self.optimizer.state_dict(), self.sharded.all_rows)

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(self._with_moments(state, self.sharded.own_rows))

    def _with_moments(self, state: Mapping[str, Any], change: Callable[[Any], list[Tensor]]) -> dict[str, Any]:
        """Copy an optimizer's state dict, with the moments of the sharded parameters changed."""
        entries = {place: dict(entry) for place, entry in sorted(state["state"].items())}
        split = [place for place in entries if self.parameters[place] in self.sharded.shards]
        moments = [(place, key) for place in split for key in sorted(entries[place]) if key != "step"]
        changed = change((self.parameters[place], entries[place][key]) for place, key in moments)
        for (place, key), value in zip(moments, changed, strict=True):
            entries[place][key] = value
        return {**state, "state": entries}

    def _gradient_norm(self) -> Tensor:
        split, whole = (
            torch.nn.utils.get_total_norm([item.grad for item in part if item.grad is not None]).item()
            for part in (self._split, self._whole)
        )
        parts = self._ranks.gather((split, whole))
        return torch.tensor(math.hypot(*(own for own, _ in parts), parts[0][1]))

    def _average_whole_gradients(self) -> None:
        """A module that sat out on every rank keeps no gradient, so that the optimizer leaves it alone."""
        own = [place for place, item in enumerate(self._whole) if item.grad is not None]
        reached = self._ranks.union(own, len(self._whole)) if self._whole else ()
        if not (used := [self._whole[place] for place in sorted(reached)]):
            return
        gradients = [torch.zeros_like(item) if item.grad is None else item.grad for item in used]
        _exchange_as_one(gradients, lambda flat: torch.distributed.all_reduce(flat.div_(self._ranks.count)))
        for item, gradient in zip(used, gradients, strict=True):
            item.grad = gradient

    def _check_gradient_source(self, _: Tensor) -> None:
        if not self._is_our_pass:
            raise CallOrderError("The script calls `backward` itself. Have the loss function return the sum of all.")


def _exchange_as_one(tensors: list[Tensor], exchange: Callable[[Tensor], object]) -> None:
    exchange(flat := torch.cat([tensor.flatten() for tensor in tensors]))
    parts = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
    torch._foreach_copy_(tensors, [part.view(tensor.shape) for part, tensor in parts])


def _refuse_direct_use(_: Tensor) -> NoReturn:
    raise CallOrderError(
        "The loss reads a weight of a sharded model, of which each rank has only some rows. Under FSDP2, only call "
        "the model, or keep that layer whole with fsdp_ignored_modules."
    )
