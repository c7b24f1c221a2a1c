"""Optimizers from the options, their state from one run to the next, and their learning rate at each step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from diffusers.optimization import get_scheduler
from transformers.optimization import Adafactor, get_inverse_sqrt_schedule

from steadytrain.core.errors import InputError, import_extra
from steadytrain.core.models.weights import Weights
from steadytrain.core.options.shared import RunOptions

# Prodigy keeps what it has learned about the step size in its parameter groups.
LEARNED_GROUP_KEYS = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")


def _create_adamw(groups: list[dict[str, Any]], options: RunOptions) -> torch.optim.Optimizer:
    """Return AdamW, or its 8-bit form, over parameter groups that are already on their device."""
    settings: dict[str, Any] = {
        "lr": options.learning_rate,
        "betas": (options.adam_beta1, options.adam_beta2),
        "weight_decay": options.adam_weight_decay,
        "eps": options.adam_epsilon,
    }
    first = groups[0]["params"][0]
    if options.use_8bit_adam:
        bitsandbytes = import_extra("bitsandbytes", "--use_8bit_adam")
        if first.is_cpu and bitsandbytes.__version__.startswith("0.4"):
            raise InputError(f"--use_8bit_adam on a CPU needs bitsandbytes 0.50, not {bitsandbytes.__version__}.")
        return bitsandbytes.optim.AdamW8bit(groups, **settings)
    return torch.optim.AdamW(groups, fused=first.device.type in ("cpu", "cuda") or None, **settings)


def create_optimizer(weights: Weights, options: RunOptions) -> torch.optim.Optimizer:
    """Return the optimizer that the options ask for, over all that `weights` trains."""
    by_role: dict[str, list[torch.nn.Parameter]] = {}
    for name, parameter in weights.parameters().items():
        by_role.setdefault(name.partition(".")[0], []).append(parameter)
    rates = {role: {"lr": added.lr, "unscaled": True} for role, added in weights.added.items() if added.lr is not None}
    settings = {role: options.group_settings(role) | rates.get(role, {}) for role in by_role}
    groups: list[dict[str, Any]] = [{"params": list(weights.parameters().values())}]
    if any(settings.values()):
        groups = [{"params": parameters, **settings[role]} for role, parameters in by_role.items()]
    if options.optimizer.lower() == "adamw":
        return _create_adamw(groups, options)
    if not options.uses_prodigy:
        # Its own rates would pass over the schedule, and scale with the weights, of which an adapter has half at zero.
        fixed_rate = {"relative_step": False, "scale_parameter": False}
        return Adafactor(groups, lr=options.learning_rate, weight_decay=options.adam_weight_decay, **fixed_rate)
    if rates:
        raise InputError(f"Prodigy finds one learning rate for all. Give {next(iter(rates))} none of its own.")
    return import_extra("prodigyopt", "--optimizer prodigy").Prodigy(
        groups,
        lr=options.learning_rate,
        betas=(options.adam_beta1, options.adam_beta2),
        beta3=options.prodigy_beta3,
        weight_decay=options.adam_weight_decay,
        eps=options.adam_epsilon,
        decouple=options.prodigy_decouple,
        use_bias_correction=options.prodigy_use_bias_correction,
        safeguard_warmup=options.prodigy_safeguard_warmup,
    )


def learned_step_size(optimizer: torch.optim.Optimizer) -> float:
    """Return what the next step multiplies the schedule's rate by: Prodigy's estimate, and 1 for any other."""
    return float(optimizer.param_groups[0].get("d", 1))


def optimized_parameters(optimizer: torch.optim.Optimizer) -> list[torch.nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def leave_out(optimizer: torch.optim.Optimizer, others: Iterable[torch.optim.Optimizer]) -> None:
    """Take the others' parameters from an optimizer that has not stepped yet."""
    theirs = {parameter for other in others for parameter in optimized_parameters(other)}
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in theirs]
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]


def adopt_optimizer_state(
    fresh: Mapping[str, Any],
    parameters: Mapping[str, torch.nn.Parameter],
    saved: Mapping[str, Any],
    saved_names: Sequence[str | None],
) -> dict[str, Any]:
    """Return the state dict `fresh` with the saved moments filled in by name. Its settings stay as the flags say.

    `parameters` and `saved_names` follow the order of their optimizers. A parameter without saved state starts afresh.
    """
    was, now = _optimizer_kind(saved), _optimizer_kind(fresh)
    if was != now:
        raise InputError(f"it was trained with {was}, and this run uses {now}")
    saved_count = sum(len(group["params"]) for group in saved["param_groups"])
    if saved_count != len(saved_names):
        raise InputError(f"its optimizer covers {saved_count} tensors, but its weights account for {len(saved_names)}")

    by_name = {name: saved["state"][place] for place, name in enumerate(saved_names) if place in saved["state"]}
    state = {}
    for place, (name, parameter) in enumerate(parameters.items()):
        if name in by_name:
            moments = by_name[name].get("exp_avg", parameter)
            if moments.shape != parameter.shape:
                raise InputError(f"its optimizer has {list(moments.shape)} for {name}, not {list(parameter.shape)}")
            state[place] = by_name[name]
    learned = {key: value for key, value in saved["param_groups"][0].items() if key in LEARNED_GROUP_KEYS}
    return {"state": state, "param_groups": [group | learned for group in fresh["param_groups"]]}


def _optimizer_kind(state_dict: Mapping[str, Any]) -> str:
    group = state_dict["param_groups"][0]
    marks = {"d": "Prodigy", "relative_step": "Adafactor", "amsgrad": "AdamW"}
    return next((kind for key, kind in marks.items() if key in group), "8-bit AdamW")


class LRSchedule:
    """Gives each parameter group its learning rate. It has no state, so a resumed run follows its own flags."""

    def __init__(self, options: RunOptions, peak_rates: Sequence[float], total_steps: int) -> None:
        self.peak_rates = list(peak_rates)
        # The libraries offer their curves only attached to an optimizer.
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=peak_rates[0])
        warmup = options.warmup_steps(total_steps)
        total_steps = total_steps + 1 if total_steps == warmup else total_steps  # 'polynomial' divides by the gap
        if options.lr_scheduler == "inverse_sqrt":
            scheduler = get_inverse_sqrt_schedule(stand_in, warmup)
        else:
            scheduler = get_scheduler(
                options.lr_scheduler,
                stand_in,
                num_warmup_steps=warmup,
                num_training_steps=total_steps,
                num_cycles=options.lr_num_cycles,
                power=options.lr_power,
            )
        self._factor = scheduler.lr_lambdas[0]

    def rates(self, steps_done: int) -> list[float]:
        return [peak * self._factor(steps_done) for peak in self.peak_rates]

    def state_dict(self, steps_done: int) -> dict[str, Any]:
        """Describe the schedule as torch's LambdaLR would, for other tools that read `scheduler.bin`."""
        return {
            "base_lrs": self.peak_rates,
            "last_epoch": steps_done,
            "_step_count": steps_done + 1,
            "_last_lr": self.rates(steps_done),
            "lr_lambdas": [None] * len(self.peak_rates),
        }
