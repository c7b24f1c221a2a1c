"""What to offer for a flag that a script does not have."""

import difflib
from collections.abc import Collection, Iterable, Mapping

ForeignFlags = Mapping[str, tuple[str, str]]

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


def suggest_flag(typed: str, known: Collection[str], foreign: ForeignFlags, prefix: str = "") -> str:
    """Return a sentence that offers a flag of the same meaning, or nothing: a wrong offer gets followed."""
    flag = typed.replace("-", "_").lower()
    is_foreign = flag in foreign and flag not in known
    ours, note = foreign[flag] if is_foreign else (flag, "")
    alike = [name for group in FLAG_SYNONYMS if set(ours.split()) & set(group) for name in group]
    offers = [name for name in (*ours.split(), *alike) if name in known or (is_foreign and name == "config")]
    if not is_foreign:
        offers += [name for name in difflib.get_close_matches(flag, known, n=5) if _is_slip_for(flag, name)]
    answer = f" Did you mean {prefix}{offers[0]}?" if offers else ""
    if is_foreign and ours and not offers:
        answer = " This trainer has nothing like it."
    return f"{answer} {note}" if note else answer


def unknown_flags_message(typed: Iterable[str], known: Collection[str], foreign: ForeignFlags, prefix: str = "") -> str:
    """Answer them all at once: a command line from another trainer has a dozen."""
    answers = {flag: suggest_flag(flag.lstrip("-"), known, foreign, prefix) for flag in typed}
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
