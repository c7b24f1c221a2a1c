"""Turn the `optimizer` and `scheduler` sections of a DeepSpeed config into options, so that checkpoints stay alike."""

from typing import Any

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import option_rules
from steadytrain.core.options.shared import RunOptions

DEEPSPEED_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
DEEPSPEED_ADAM_OPTIONS = {
    "lr": "learning_rate",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "adam_weight_decay",
}
DEEPSPEED_SCHEDULE_OPTIONS = {"warmup_max_lr": "learning_rate", "warmup_num_steps": "lr_warmup_steps"}
# Parameters that no flag stands for, with the only value that they can have here.
DEEPSPEED_FIXED_VALUES = {
    "adam_w_mode": True,
    "amsgrad": False,
    "bias_correction": True,
    "warmup_min_lr": 0,
    "warmup_min_ratio": 0,
    "cos_min_ratio": 0,
    "warmup_type": "linear",
    "last_batch_iteration": -1,
}


def take_deepspeed_sections(config: dict[str, Any], options: RunOptions) -> dict[str, Any]:
    """Remove both sections from the config, and return the options that they set. `auto` leaves one to its flag."""
    resolved: dict[str, Any] = {}
    if optimizer := config.pop("optimizer", None):
        if str(optimizer.get("type")).lower() not in ("adamw", "adam"):  # DeepSpeed's Adam decouples its decay too
            raise InputError(f"The DeepSpeed config's optimizer is {optimizer.get('type')}. Only AdamW works here.")
        values = dict(optimizer.get("params", {}))
        values.pop("torch_adam", None)  # which of two implementations
        if isinstance(values.get("betas"), list) and len(values["betas"]) == 2:
            values["beta1"], values["beta2"] = values.pop("betas")
        resolved |= _section_options("optimizer", values, DEEPSPEED_ADAM_OPTIONS, DEEPSPEED_FIXED_VALUES, options)
    if scheduler := config.pop("scheduler", None):
        if (kind := scheduler.get("type")) not in DEEPSPEED_SCHEDULES:
            raise InputError(
                f"The DeepSpeed config's scheduler is {kind}. Use one of {', '.join(DEEPSPEED_SCHEDULES)}, or remove "
                f"the section and set {options.flag('lr_scheduler')}."
            )
        fixed = DEEPSPEED_FIXED_VALUES | {"total_num_steps": options.max_train_steps or "auto"}
        resolved |= _section_options(
            "scheduler", scheduler.get("params", {}), DEEPSPEED_SCHEDULE_OPTIONS, fixed, options
        )
        resolved["lr_scheduler"] = DEEPSPEED_SCHEDULES[kind]
        say(
            f"DeepSpeed's {kind} sets {options.flag('lr_scheduler')} {resolved['lr_scheduler']}, with a linear warm-up "
            f"as {options.flag('lr_warmup_steps')} {resolved.get('lr_warmup_steps', options.lr_warmup_steps)} gives. "
            "Without the config's scheduler section, the flags decide."
        )
    else:
        options.note_unused_warmup()
    return resolved


def _section_options(
    section: str, values: dict[str, Any], names: dict[str, str], fixed: dict[str, Any], options: RunOptions
) -> dict[str, Any]:
    resolved = {}
    for key, value in values.items():
        if value == "auto" or (key in fixed and value == fixed[key]):
            continue
        if not (name := names.get(key)):
            remedy = f"Set it to {fixed[key]!r}, or remove it." if key in fixed else "Remove it."
            raise InputError(
                f"The DeepSpeed config's {section} has {key} = {value!r}, which is not supported. {remedy}"
            )
        is_number = isinstance(value, int | float)
        if demand := option_rules(type(options), name).demand(value) if is_number else 'a number or "auto"':
            raise InputError(f"The DeepSpeed config's {key} must be {demand}, not {value!r}.")
        if value != getattr(options, name):
            say(f"DeepSpeed's {key} of {value} overrides {options.flag(name)} {getattr(options, name)}.")
        resolved[name] = value
    return resolved
