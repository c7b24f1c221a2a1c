"""The lines of the plan that a run prints at its start: what decides its result."""

import torch

from steadytrain.core.checkpoints.progress import Progress
from steadytrain.core.options.shared import AdapterOptions, RunOptions


def describe_training(progress: Progress, ranks: int) -> dict[str, str]:
    options, samples = progress.options, progress.plan.samples
    rows = {"Data": samples.description, "Steps": _describe_steps(progress, ranks)}
    if progress.total_steps and progress.epochs_done is not None:
        least, most = (_rounded(progress.epochs * count) for count in samples.showings_in_epoch())
        times = f"{least} to {most} times" if least != most else "once" if most == "1" else f"{most} times"
        rows["Epochs"] = f"{_rounded(progress.epochs)}, in which each {samples.noun} is seen {times}"
    rows["Optimizer"] = _describe_optimizer(progress)
    if isinstance(options, AdapterOptions) and getattr(options, "use_lora", True):
        alpha = options.lora_alpha or options.rank
        rows["Adapter"] = f"{'DoRA' if options.use_dora else 'LoRA'}, rank {options.rank}, alpha {alpha:g}"
    return rows


def describe_own_optimizer(optimizer: torch.optim.Optimizer, peak_rates: list[float]) -> str:
    rates = " and ".join(dict.fromkeys(f"{rate:g}" for rate in peak_rates[: len(optimizer.param_groups)]))
    return f"the script's own {type(optimizer).__name__} at a learning rate of {rates}, in place of the one above"


def _describe_steps(progress: Progress, ranks: int) -> str:
    options, plan = progress.options, progress.plan
    if not progress.total_steps:
        return "none: nothing is trained"
    done = f", {progress.step:,} done" if progress.step else ""
    epoch = "" if progress.epochs_done is None else f"{plan.steps_per_epoch:,} an epoch; up to "
    return (
        f"{progress.total_steps:,}{done}; {epoch}{plan.step_size} samples each "
        f"(batch {options.train_batch_size} x accumulation {options.gradient_accumulation_steps} x devices {ranks})"
    )


def _describe_optimizer(progress: Progress) -> str:
    options = progress.options
    rate = f"{options.learning_rate * (progress.plan.step_size if options.scale_lr else 1):g}"
    if options.scale_lr:
        rate += " (after --scale_lr)"
    if getattr(options, "train_text_encoder", False) and (own := options.group_settings("text_encoder").get("lr")):
        rate += f", and {own:g} for the text encoders"
    warmup = 0 if options.lr_scheduler == "constant" else options.warmup_steps(progress.total_steps)
    schedule = options.lr_scheduler + (f" with {warmup:,} step{'s' * (warmup != 1)} of warm-up" if warmup else "")
    return f"{_optimizer_name(options)} at a learning rate of {rate}; schedule {schedule.replace('_with_warmup', '')}"


def _optimizer_name(options: RunOptions) -> str:
    kind = options.optimizer.lower()
    return kind.capitalize() if kind != "adamw" else "8-bit AdamW" if options.use_8bit_adam else "AdamW"


def _rounded(count: float) -> str:
    return f"{count:,.0f}" if count >= 10 else f"{count:.2g}"
