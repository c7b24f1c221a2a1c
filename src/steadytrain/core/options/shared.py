"""The options that all trainers share."""

import os
import sys
from dataclasses import dataclass
from typing import Any, ClassVar

from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import BaseOptions, option
from steadytrain.core.options.quantization import QUANTIZED_KINDS, Quantization
from steadytrain.core.text import CodePage

# Far beyond any real run. More is a slip of the finger, and would exhaust the machine or overflow a counter.
MOST_STEPS = 10**12
MOST_WORKERS = 1024
SCHEDULE_NAMES = (
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
)


@dataclass(kw_only=True)
class LengthOptions(BaseOptions):
    """Batches and length of the run."""

    train_batch_size: int = option(16, "Samples that one device works on at a time.", at_least=1)
    gradient_accumulation_steps: int = option(1, "Batches on each device that make up one step.", at_least=1)
    num_train_epochs: float = option(
        100, "Passes over the data, unless a step count is given.", at_least=0, at_most=MOST_STEPS
    )
    max_train_steps: int | None = option(None, "Optimizer steps in the whole run.", at_least=0, at_most=MOST_STEPS)
    max_train_minutes: float | None = option(None, "Write a checkpoint and stop before this time is up.", above=0)
    seed: int | None = option(None, "Source of all randomness. Without it one is drawn, printed and stored.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_train_steps is not None and self.max_train_steps > 0:
            self.note_unused(f"beside {self.flag('max_train_steps')}", "num_train_epochs")


@dataclass(kw_only=True)
class OptimizerOptions(BaseOptions):
    """Optimizer and learning rate."""

    learning_rate: float = option(1e-4, "The learning rate at the top of the schedule.", at_least=0)
    scale_lr: bool = option(False, "Multiply the learning rate by the samples in a step, over all devices.")
    lr_scheduler: str = option("constant", "How the learning rate changes.", choices=SCHEDULE_NAMES)
    lr_warmup_steps: int = option(500, "Steps of warm-up from zero; 'constant' has none.", at_least=0)
    lr_num_cycles: int = option(1, "Cycles of the 'cosine_with_restarts' schedule.", at_least=1)
    lr_power: float = option(1.0, "Exponent of the 'polynomial' schedule.", at_least=0)
    adam_beta1: float = option(0.9, "Decay of the running mean of gradients.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "Decay of the running mean of squared gradients.", at_least=0, below=1)
    adam_weight_decay: float = option(0.01, "Decoupled weight decay.", at_least=0)
    adam_epsilon: float = option(1e-8, "Keeps the update's denominator away from zero.", above=0)
    use_8bit_adam: bool = option(False, "Hold Adam's moments in 8 bits. Needs bitsandbytes.")
    max_grad_norm: float = option(1.0, "Scale longer gradients down to this norm; 0 turns that off.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        reason = f"with {self.flag('lr_scheduler')} {self.lr_scheduler}"
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() != "true":  # its config may name another schedule
            self.note_unused_warmup()
        if self.lr_scheduler != "cosine_with_restarts":
            self.note_unused(reason, "lr_num_cycles")
        if self.lr_scheduler != "polynomial":
            self.note_unused(reason, "lr_power")
        elif self.learning_rate <= 1e-7:
            raise InputError(
                f"{self.flag('lr_scheduler')} polynomial ends at 1e-7, so the learning rate must be higher."
            )

    def note_unused_warmup(self) -> None:
        if self.lr_scheduler == "constant" and self.lr_warmup_steps:
            reason = f"with {self.flag('lr_scheduler')} constant; constant_with_warmup uses it"
            self.note_unused(reason, "lr_warmup_steps")

    def warmup_steps(self, total_steps: int) -> int:
        return self.lr_warmup_steps

    def group_settings(self, role: str) -> dict[str, Any]:
        """Return what the optimizer does differently for this role's parameters."""
        return {}


@dataclass(kw_only=True)
class TextFileOptions(BaseOptions):
    """Text files."""

    text_encoding: str | None = option(
        None, "Encoding of tables, text files and the config file that are not Unicode, such as cp1251; else cp1252."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        CodePage(self.text_encoding)


@dataclass(kw_only=True)
class CacheOptions(BaseOptions):
    """Downloads and the cache."""

    hub_token: str | None = option(None, "Hub access token. HF_TOKEN keeps it off the command line.", secret=True)
    cache_dir: str | None = option(None, "Folder for downloads and encoded data, instead of Hugging Face's cache.")
    cache_limit_gb: float = option(20.0, "Disk space that encoded data may take.", at_least=0)


@dataclass(kw_only=True)
class OutputOptions(CacheOptions):
    """Output and checkpoints."""

    output_dir: str = option("output", "Folder for the result, checkpoints, metrics and samples.")
    checkpointing_steps: int = option(500, "Steps between checkpoints.", at_least=1)
    checkpoints_total_limit: int | None = option(None, "Keep only this many of the newest checkpoints.", at_least=1)
    resume_from_checkpoint: str | None = option(None, "'latest', a checkpoint's name, or a path to one anywhere.")
    push_to_hub: bool = option(False, "Upload the result and a model card to the Hugging Face Hub.")
    hub_model_id: str | None = option(None, "Repository to upload to. The output folder's name serves otherwise.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.output_dir = os.path.expanduser(self.output_dir)  # noqa: PTH111 - Path raises for an unknown user
        if not self.push_to_hub:
            self.note_unused("without --push_to_hub", "hub_model_id")


@dataclass(kw_only=True)
class BestStepOptions(BaseOptions):
    """Choosing the result."""

    keep_best: bool = option(False, "Keep the weights with the lowest eval_loss in the output folder's best/.")
    early_stopping_patience: int | None = option(
        None, "End the run after this many evaluations in a row without a lower eval_loss.", at_least=1
    )

    @property
    def watches_eval_loss(self) -> bool:
        return self.keep_best or self.early_stopping_patience is not None

    def require_evaluations(self, remedy: str) -> None:
        """Call this for a run that will measure no eval_loss."""
        if self.watches_eval_loss:
            flag = self.flag("keep_best" if self.keep_best else "early_stopping_patience")
            raise InputError(f"{flag} goes by eval_loss, which this run does not measure. {remedy}")


@dataclass(kw_only=True)
class TrackingOptions(BaseOptions):
    """Tracking."""

    report_to: str = option("tensorboard", "Trackers, joined by commas: tensorboard, wandb and so on; all; or none.")
    logging_dir: str = option("logs", "TensorBoard's folder, inside the output folder unless the path is absolute.")
    logging_steps: int = option(1, "Steps between reports to trackers. metrics.jsonl gets every step.", at_least=1)
    tracker_project_name: str = option("text2image-fine-tune", "Project under which trackers file the run.")
    tracker_run_name: str | None = option(None, "The run's name in wandb.")

    def tracker_key(self, metric: str) -> str:
        """Name a column of metrics.jsonl as this trainer's dashboards expect it."""
        return "train_loss" if metric == "loss" else metric


@dataclass(kw_only=True)
class MachineOptions(CacheOptions):
    """Precision, speed and memory."""

    mixed_precision: str | None = option(
        None, "Precision of the forward pass. Without it, accelerate's setting holds.", choices=("no", "fp16", "bf16")
    )
    gradient_checkpointing: bool = option(False, "Recompute activations in the backward pass: less memory, more time.")
    allow_tf32: bool = option(False, "Let float32 matrix products use TF32 on NVIDIA GPUs that have it.")
    deterministic: bool = option(
        False, "Use only reproducible GPU kernels, and encode each image and caption alone. Slower."
    )
    compile: bool = option(False, "Compile the trained models' repeated blocks with torch.compile.")
    no_cpu_kernels: bool = option(False, "On a CPU, keep torch's own linear layers and convolutions. Slower.")
    # Only Linux starts workers at once. Elsewhere each would first import all the libraries again.
    dataloader_num_workers: int = option(
        2 if sys.platform == "linux" else 0,
        "Processes that read data ahead of the step; with 0, the step waits for it.",
        at_least=0,
        at_most=MOST_WORKERS,
    )
    dataloader_pin_memory: bool = option(True, "Stage batches in page-locked memory on their way to a GPU.")
    local_rank: int = option(-1, "Old launchers pass this. The rank is read from the environment.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.note_unused("as the rank is read from the environment", "local_rank")

    @property
    def forces_cpu(self) -> bool:
        return False

    def compiler(self, backend: str | None, mode: str) -> tuple[str | None, str]:
        """Choose the backend and the mode of torch.compile, given the launcher's."""
        return backend, mode


@dataclass(kw_only=True)
class RunOptions(
    MachineOptions, TrackingOptions, BestStepOptions, OutputOptions, OptimizerOptions, LengthOptions, TextFileOptions
):
    """Everything that `Run` reads."""

    CAN_SHARD: ClassVar[bool] = True  # whether the trainer runs under FSDP2
    # Fields that are worth a try after running out of memory, and how to set them.
    MEMORY_SAVERS: ClassVar[dict[str, str]] = {
        "train_batch_size": "lower",
        "gradient_accumulation_steps": "higher, to keep the step's size",
        "gradient_checkpointing": "on",
        "mixed_precision": "in half precision",
        "use_8bit_adam": "on",
    }


@dataclass(kw_only=True)
class AdapterOptions(BaseOptions):
    """The adapter."""

    rank: int = option(4, "Inner size of each low-rank pair.", at_least=1, at_most=4096)
    lora_alpha: float | None = option(None, "The update is scaled by alpha / rank. Equals the rank if unset.", above=0)
    lora_dropout: float = option(0.0, "Chance of dropping each input of an adapter.", at_least=0, below=1)
    use_dora: bool = option(False, "Learn each weight's magnitude apart from its direction (DoRA).")
    lora_layers: str | None = option(
        None,
        "Layers to adapt, joined by commas: attention, all-linear, all (with convolutions), or endings such as to_q.",
    )
    init_lora: str | None = option(None, "An adapter file or folder to continue from, with a fresh optimizer.")
    quantize_base: str | None = option(
        None,
        "Hold the frozen blocks' linear layers in few bits. All but fp8 need bitsandbytes.",
        choices=QUANTIZED_KINDS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_dora and self.quantize_base in ("int8", "fp8"):
            raise InputError(f"--use_dora does not work on --quantize_base {self.quantize_base}. Use nf4.")

    @property
    def quantization(self) -> Quantization | None:
        return Quantization(self.quantize_base) if self.quantize_base else None
