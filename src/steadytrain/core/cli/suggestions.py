"""What to offer for a flag that a script does not have."""

import difflib
from collections.abc import Collection

# Flags of kohya's scripts and of the other trainers here that do one job. The first that a script has is offered.
FLAG_SYNONYMS = (
    ("class_data_dir", "reg_data_dir"),
    ("train_data_dir", "instance_data_dir", "train_dataset_name"),
    ("pretrained_model_name_or_path", "model_name_or_path"),
    ("rank", "network_dim", "lora_rank", "lora_r"),
    ("lora_alpha", "network_alpha"),
    ("lora_dropout", "network_dropout"),
    ("init_lora", "network_weights"),
    ("learning_rate", "unet_lr", "lr"),
    ("train_batch_size", "per_device_train_batch_size", "batch_size"),
    ("num_train_epochs", "max_train_epochs", "epochs"),
    ("max_train_steps", "max_steps"),
    ("checkpointing_steps", "save_steps", "save_every_n_steps"),
    ("checkpoints_total_limit", "save_total_limit"),
    ("validation_steps", "sample_every_n_steps"),
    ("validation_epochs", "sample_every_n_epochs"),
    ("lr_warmup_steps", "warmup_steps"),
    ("mixed_precision", "dtype"),
    ("aspect_buckets", "enable_bucket"),
    ("random_flip", "flip_aug"),
    ("snr_gamma", "min_snr_gamma"),
    ("repeats", "dataset_repeats"),
    ("caption_dropout", "caption_dropout_rate"),
    ("optimizer", "optimizer_type"),
    ("report_to", "log_with"),
    ("dataloader_num_workers", "max_data_loader_n_workers"),
)
PRIOR_PRESERVATION_FLAGS = ("reg_data_dir", "class_data_dir", "class_prompt", "with_prior_preservation")


def suggest_flag(typed: str, known: Collection[str], prefix: str = "") -> str:
    """Return a sentence that offers a flag of the same meaning, or nothing: a wrong offer gets followed."""
    flag = typed.replace("-", "_").lower()
    if flag in PRIOR_PRESERVATION_FLAGS and "class_data_dir" not in known:
        return " Only the DreamBooth trainers take regularisation images."
    if flag == "reg_data_dir":
        return f" Use {prefix}class_data_dir, with {prefix}with_prior_preservation and {prefix}class_prompt."
    offers = [name for group in FLAG_SYNONYMS if flag in group for name in group if name in known]
    offers += [name for name in difflib.get_close_matches(flag, known, n=5) if _is_slip_for(flag, name)]
    return f" Did you mean {prefix}{offers[0]}?" if offers else ""


def _is_slip_for(typed: str, flag: str) -> bool:
    """Judge only the words in which they differ: any two names that end in `_data_dir` look alike."""
    words, meant = typed.split("_"), flag.split("_")
    extra, lacking = "".join(w for w in words if w not in meant), "".join(w for w in meant if w not in words)
    return not extra or difflib.SequenceMatcher(None, extra, lacking).ratio() >= 0.65
