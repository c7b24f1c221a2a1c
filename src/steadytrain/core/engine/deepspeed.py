"""The backward pass and the optimizer step under DeepSpeed ZeRO-1 or ZeRO-2.

Checkpoints hold the gathered float32 state in the ordinary format, so they move freely between DeepSpeed, DDP and
any number of devices.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator

from steadytrain.core.console import say
from steadytrain.core.engine.ddp import Engine, Losses, TrainedModels
from steadytrain.core.engine.deepspeed_sections import take_deepspeed_sections
from steadytrain.core.engine.optimizer import optimized_parameters
from steadytrain.core.errors import InputError
from steadytrain.core.models.transfer import swapped_values
from steadytrain.core.options.shared import RunOptions

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
DEEPSPEED_SCALER_FIELDS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")


def resolve_deepspeed_config(accelerator: Accelerator, options: RunOptions) -> dict[str, Any]:
    """Fill what DeepSpeed's config leaves open from the flags. Its own numbers win: return the options they set."""
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    zero = config.setdefault("zero_optimization", {})
    if zero.get("stage") not in (1, 2):
        raise InputError(f"DeepSpeed ZeRO-{zero.get('stage', 0)} is not supported. Use ZeRO-2.")
    if options.use_8bit_adam:
        raise InputError("--use_8bit_adam does not work under DeepSpeed, which shards float32 moments instead.")

    resolved = take_deepspeed_sections(config, options)
    for key, name in (
        ("train_micro_batch_size_per_gpu", "train_batch_size"),
        ("gradient_accumulation_steps", "gradient_accumulation_steps"),
        ("gradient_clipping", "max_grad_norm"),
    ):
        if config.get(key, "auto") == "auto":
            config[key] = getattr(options, name)
        elif config[key] != getattr(options, name):
            say(f"DeepSpeed's {key} of {config[key]} overrides {options.flag(name)} {getattr(options, name)}.")
        resolved[name] = config[key]
    accelerator.gradient_accumulation_steps = resolved["gradient_accumulation_steps"]
    step_size = resolved["train_batch_size"] * resolved["gradient_accumulation_steps"] * accelerator.num_processes
    if config.get("train_batch_size", "auto") not in ("auto", step_size):
        raise InputError(
            f"DeepSpeed's train_batch_size is {config['train_batch_size']}, but batch x accumulation x devices is "
            f"{step_size}. Set it to 'auto'."
        )
    # Accelerate would fill these from a hidden size, which a UNet does not have.
    config["zero_optimization"] = {key: value for key, value in zero.items() if value != "auto"}
    if config.get("bf16", {}).get("enabled"):
        config["bf16"].setdefault("check_grad_overflow", True)  # or it steps on NaN
    return resolved


class DeepSpeedEngine(Engine):
    """Leaves accumulation, loss scaling and clipping to DeepSpeed."""

    keeps_gradients = False

    def __init__(self, accelerator: Accelerator, models: TrainedModels, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.AdamW):
            raise InputError(f"Only AdamW works under DeepSpeed, not {type(optimizer).__name__}.")
        self.accelerator = accelerator
        self.parameters = optimized_parameters(optimizer)
        self._unsharded_groups = optimizer.state_dict()["param_groups"]

        # DeepSpeed casts everything to half precision, and takes its master weights from the rounded values.
        exact = [parameter.data for parameter in self.parameters]
        frozen = [(parameter, parameter.data) for parameter in models.parameters() if not parameter.requires_grad]
        buffers = [(module, dict(module.named_buffers(recurse=False))) for module in models.modules()]
        for parameter, value in frozen:
            parameter.data = value.flatten().view(value.shape)  # its broadcast cannot take channels-last weights
        self.module, _ = accelerator.prepare(models, optimizer)
        self._zero = self.module.optimizer
        self.optimizer = self._zero.optimizer
        for parameter, value in zip(self.parameters, exact, strict=True):
            parameter.set_full_hp_param(value)  # type: ignore[attr-defined]
        for parameter, value in frozen:
            parameter.data = value
        for module, originals in buffers:
            module._buffers.update(originals)
        self._create_moments()
        self._zero.loss_scaler.raise_error_at_min_scale = False  # the run stops by itself then, and says why

    def backward(self, compute: Callable[[], Losses], share: float, is_last: bool) -> Losses:
        self.module.set_gradient_accumulation_boundary(is_last)
        losses = self.module(compute)
        # DeepSpeed divides by its accumulation steps and by the ranks; the shares already account for both.
        divisor = self.module.gradient_accumulation_steps() * self.accelerator.num_processes
        self.module.backward(losses["loss"] * (share * divisor))
        return losses

    def step(self, rates: list[float]) -> float:
        self._set_rates(rates)
        self.module.step()
        length = float(self.module.get_global_grad_norm()) if self.module.was_step_applied() else math.inf
        return length if length >= 0 else math.inf  # DeepSpeed reports a non-finite norm as -1

    def clear_gradients(self) -> None:
        """DeepSpeed has done so in its step."""

    def loss_scale(self) -> float:
        return float(self._zero.loss_scaler.cur_scale)

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        values = [self._gather(parameter) for parameter in self.parameters]
        with swapped_values(self.parameters, values) if self.accelerator.is_main_process else contextlib.nullcontext():
            yield

    def optimizer_state(self) -> dict[str, Any]:
        state = {}
        for group, shard in zip(self._unsharded_groups, self._shards(), strict=True):
            steps = float(self.optimizer.state[shard]["step"])
            for place in group["params"]:
                moments = {key: self._gather(self.parameters[place], key) for key in ADAM_MOMENTS}
                state[place] = {"step": torch.tensor(steps), **moments}
        return {"state": state, "param_groups": self._unsharded_groups}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        for group, shard in zip(self._unsharded_groups, self._shards(), strict=True):
            steps = max(int(state["state"].get(place, {}).get("step", 0)) for place in group["params"])
            self.optimizer.state[shard]["step"] += steps
        for place, moments in state["state"].items():
            for key in ADAM_MOMENTS:
                self.parameters[place].set_full_hp_param(moments[key], key)

    def scaler_state(self) -> dict[str, Any]:
        scaler = self._zero.loss_scaler
        if not scaler.dynamic:
            return {}
        return {"scale": scaler.cur_scale} | {name: getattr(scaler, name) for name in DEEPSPEED_SCALER_FIELDS}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        scaler = self._zero.loss_scaler
        if scaler.dynamic:
            scaler.cur_scale = state["scale"]
            vars(scaler).update({name: state[name] for name in DEEPSPEED_SCALER_FIELDS if name in state})

    def _shards(self) -> list[torch.Tensor]:
        """Each parameter group has become one flat tensor, of which this rank holds a part."""
        return [group["params"][0] for group in self.optimizer.param_groups]

    def _create_moments(self) -> None:
        """Left to the first step, they could not be restored, and DeepSpeed would keep track of one group's only."""
        for shard in self._shards():
            is_torch = isinstance(self.optimizer, torch.optim.AdamW)  # offloading swaps in DeepSpeed's own Adam
            counter = torch.zeros((), device=shard.device) if is_torch else 0
            self.optimizer.state[shard] = {"step": counter} | {key: torch.zeros_like(shard) for key in ADAM_MOMENTS}
        self._zero._lazy_init_hp_params_optimizer_state()

    def _gather(self, parameter: Any, moment: str | None = None) -> torch.Tensor:
        """Collect a sharded float32 tensor. Only the first rank keeps it, and off the GPU."""
        whole = parameter.get_full_hp_param(moment)
        return whole.cpu() if self.accelerator.is_main_process else torch.empty(0)
