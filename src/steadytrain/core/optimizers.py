"""Build optimizers from the options, and carry their state from one run to the next."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from steadytrain.core.errors import InputError
from steadytrain.core.run_options import RunOptions

# Prodigy keeps what it has learned about the step size in its parameter groups.
LEARNED_GROUP_KEYS = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")


def import_extra(module: str, flag: str) -> ModuleType:
    """Import an optional dependency, or say which flag needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{flag} needs {module} ({error}). Install it with `pip install {module}`.") from error


def create_adamw(parameters: Iterable[Any], options: RunOptions) -> torch.optim.Optimizer:
    """Return AdamW, or its 8-bit form, over parameters or parameter groups that are already on their device."""
    parameters = list(parameters)
    settings: dict[str, Any] = {
        "lr": options.learning_rate,
        "betas": (options.adam_beta1, options.adam_beta2),
        "weight_decay": options.adam_weight_decay,
        "eps": options.adam_epsilon,
    }
    if options.use_8bit_adam:
        return import_extra("bitsandbytes", "--use_8bit_adam").optim.AdamW8bit(parameters, **settings)
    first = parameters[0]["params"][0] if isinstance(parameters[0], dict) else parameters[0]
    return torch.optim.AdamW(parameters, fused=first.device.type in ("cpu", "cuda") or None, **settings)


def optimized_parameters(optimizer: torch.optim.Optimizer) -> list[torch.nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def adopt_optimizer_state(
    fresh: Mapping[str, Any],
    parameters: Mapping[str, torch.nn.Parameter],
    saved: Mapping[str, Any],
    saved_names: Sequence[str | None],
) -> dict[str, Any]:
    """Return the state dict `fresh` with the saved moments filled in by name. Rates and decays stay as the flags say.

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
    return "Prodigy" if "d" in group else "AdamW" if "amsgrad" in group else "8-bit AdamW"
