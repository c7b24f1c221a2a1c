"""What to offer for a flag that a script does not have."""

import difflib
from collections.abc import Collection, Iterable

from steadytrain.core.options.kohya_flags import find_kohya_flag

# Flags of different trainers that do one job. The first that a script has is offered.
FLAG_SYNONYMS = (
    ("train_data_dir", "instance_data_dir", "train_dataset_name"),
    ("pretrained_model_name_or_path", "model_name_or_path"),
    ("rank", "lora_rank", "lora_r"),
    ("learning_rate", "lr"),
    ("train_batch_size", "per_device_train_batch_size", "batch_size"),
    ("num_train_epochs", "epochs"),
    ("max_train_steps", "max_steps"),
    ("checkpointing_steps", "save_steps"),
    ("checkpoints_total_limit", "save_total_limit"),
    ("lr_warmup_steps", "warmup_steps"),
    ("mixed_precision", "dtype"),
    ("caption_dropout", "proportion_empty_prompts"),
)
PRIOR_PRESERVATION_FLAGS = ("class_data_dir", "class_prompt", "with_prior_preservation")


def suggest_flag(typed: str, known: Collection[str], prefix: str = "") -> str:
    """Return a sentence that offers a flag of the same meaning, or nothing: a wrong offer gets followed."""
    flag = typed.replace("-", "_").lower()
    if flag in PRIOR_PRESERVATION_FLAGS and "class_data_dir" not in known:
        return " Only the DreamBooth trainers take regularisation images."
    kohya = None if flag in known else find_kohya_flag(flag)
    meant = kohya.ours.split() if kohya else [flag]
    alike = [name for group in FLAG_SYNONYMS if set(meant) & set(group) for name in group]
    offers = [name for name in (*meant, *alike) if name in known or (kohya and name == "config")]
    if not kohya:
        offers += [name for name in difflib.get_close_matches(flag, known, n=5) if _is_slip_for(flag, name)]
    answer = f" Did you mean {prefix}{offers[0]}?" if offers else ""
    if kohya and meant and not offers:
        answer = " This trainer has nothing like it."
    return f"{answer} {kohya.note}" if kohya and kohya.note else answer


def unknown_flags_message(typed: Iterable[str], known: Collection[str], prefix: str = "") -> str:
    """Answer them all at once: a command line from another trainer has a dozen."""
    answers = {flag: suggest_flag(flag.lstrip("-"), known, prefix) for flag in typed}
    if len(answers) == 1:
        ((flag, answer),) = answers.items()
        return f"no option {flag if prefix else repr(flag)}.{answer}"
    return "no option under these names:" + "".join(
        f"\n  {flag}:{text or ' Unknown.'}" for flag, text in answers.items()
    )


def _is_slip_for(typed: str, flag: str) -> bool:
    """Judge only the words in which they differ: any two names that end in `_data_dir` look alike."""
    words, meant = typed.split("_"), flag.split("_")
    extra, lacking = "".join(w for w in words if w not in meant), "".join(w for w in meant if w not in words)
    return not extra or difflib.SequenceMatcher(None, extra, lacking).ratio() >= 0.65
