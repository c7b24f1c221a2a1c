"""The options that all trainers share."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import BaseOptions, Ignored, option
from steadytrain.core.options.memory import Cost, Saver, read_fraction
from steadytrain.core.options.optimizer import OptimizerOptions
from steadytrain.core.options.quantization import QUANTIZED_KINDS, Quantization
from steadytrain.core.text import require_text_encoding

# Far beyond any real run. More is a slip of the finger, and would exhaust the machine or overflow a counter.
MOST_STEPS = 10**12
MOST_WORKERS = 1024


@dataclass(kw_only=True)
class CacheOptions(BaseOptions):
    """Downloads and the cache."""

    hub_token: str | None = option(
        None,
        "Hub access token. HF_TOKEN keeps it off the command line.",
        secret=True,
        group="Downloads and the cache",
        per_launch=True,
    )
    cache_dir: str | None = option(None, "Folder for downloads and encoded data, instead of Hugging Face's cache.")
    cache_limit_gb: float = option(20.0, "Disk space that encoded data may take.", at_least=0)


@dataclass(kw_only=True)
class RunOptions(CacheOptions, OptimizerOptions):
    """Everything that `Run` reads."""

    IGNORED_FLAGS: ClassVar[Mapping[str, str | Ignored]] = {
        "local_rank": Ignored("the rank is read from the environment", -1)
    }
    CAN_SHARD: ClassVar[bool] = True  # whether the trainer runs under FSDP2
    AFTER_RUNNING_OUT: ClassVar[str] = ""  # what to do besides trying these flags
    MEMORY_SAVERS: ClassVar[tuple[Saver, ...]] = (
        Saver("train_batch_size", 1, Cost.TIME),
        Saver("gradient_checkpointing", True, Cost.TIME),
        Saver("gradient_checkpointing_fraction", 1, Cost.TIME),
        Saver("use_8bit_adam", True, Cost.RESULT),
        Saver("quantize_base", "fp8", Cost.RESULT),
        Saver("quantize_base", "nf4", Cost.RESULT),
    )

    train_batch_size: int = option(
        16, "Samples that one device works on at a time.", at_least=1, group="Batches and length of the run"
    )
    gradient_accumulation_steps: int = option(1, "Batches on each device that make up one step.", at_least=1)
    num_train_epochs: float = option(
        100,
        "Passes over the data, unless a step count is given.",
        at_least=0,
        at_most=MOST_STEPS,
        replaces=("max_train_steps",),
    )
    max_train_steps: int | None = option(None, "Optimizer steps in the whole run.", at_least=0, at_most=MOST_STEPS)
    max_train_minutes: float | None = option(
        None, "Write a checkpoint and stop before this time is up.", above=0, per_launch=True
    )
    seed: int | None = option(
        None,
        "Source of all randomness. Without it one is drawn, printed and stored.",
        at_least=-(2**63),
        at_most=2**64 - 1,
    )

    text_encoding: str | None = option(
        None,
        "Encoding of tables, text files and the config file that are not Unicode, such as cp1252 or gbk.",
        group="Reading the data",
    )
    data_rules: int = option(
        2,
        "With 1, data is read and checked by the older rules. A resumed run keeps its own.",
        choices=(1, 2),
        formerly=1,
    )

    output_dir: str = option(
        "output",
        "Folder for the result, checkpoints, metrics and samples.",
        group="Output and checkpoints",
        per_launch=True,
    )
    checkpointing_steps: int = option(500, "Steps between checkpoints.", at_least=1)
    checkpoints_total_limit: int | None = option(None, "Keep only this many of the newest checkpoints.", at_least=1)
    resume_from_checkpoint: str | None = option(None, "'latest', a checkpoint's name, or a path to one anywhere.")
    push_to_hub: bool = option(False, "Upload the result and a model card to the Hugging Face Hub.")
    hub_model_id: str | None = option(
        None, "Repository to upload to, even over another run's upload. The output folder's name serves otherwise."
    )
    hub_private_repo: bool | None = option(True, "Only with false may the upload be public.")
    hub_repository: str | None = field(default=None, init=False, repr=False, compare=False)  # as the Hub spells it

    keep_best: bool = option(
        False, "Keep the weights with the lowest eval_loss in the output folder's best/.", group="Choosing the result"
    )
    early_stopping_patience: int | None = option(
        None, "End the run after this many evaluations in a row without a lower eval_loss.", at_least=1
    )
    load_best_model_at_end: bool | None = option(
        None, "Keep the best weights, and make them the result. Early stopping implies it.", formerly=False
    )

    report_to: str = option(
        "tensorboard",
        "Trackers, joined by commas: tensorboard, wandb and so on; all; or none.",
        group="Tracking",
        per_launch=True,
    )
    logging_dir: str = option("logs", "TensorBoard's folder, inside the output folder unless the path is absolute.")
    logging_steps: int = option(1, "Steps between reports to trackers. metrics.jsonl gets every step.", at_least=1)
    tracker_project_name: str = option("text2image-fine-tune", "Project under which trackers file the run.")
    tracker_run_name: str | None = option(None, "The run's name in wandb.")

    mixed_precision: str | None = option(
        None,
        "Precision of the forward pass. Without it, accelerate's setting holds.",
        choices=("no", "fp16", "bf16"),
        group="Precision",
    )
    gradient_checkpointing: bool = option(
        False,
        "Recompute activations in the backward pass: less memory, more time.",
        group="Speed and memory",
        per_launch=True,
    )
    gradient_checkpointing_fraction: str | None = option(
        None, "Recompute only this share of the blocks, from 0 to 1, or with 'auto' the fewest that fit the GPU."
    )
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

    def __post_init__(self) -> None:
        super().__post_init__()
        require_text_encoding(self.text_encoding)
        if self.gradient_checkpointing_fraction is not None:
            self.gradient_checkpointing_fraction = read_fraction(self.gradient_checkpointing_fraction)
            self.gradient_checkpointing = True
        if self.max_train_steps is not None and self.max_train_steps > 0:
            self.note_unused(f"beside {self.flag('max_train_steps')}", "num_train_epochs")
        if self.load_best_model_at_end is None and self.early_stopping_patience is not None:
            self.load_best_model_at_end = True
            if not self.keep_best and "keep_best" in self.given:
                say("Early stopping implies --keep_best. --load_best_model_at_end false turns that off.")
        self.keep_best |= bool(self.load_best_model_at_end)
        self.output_dir = os.path.expanduser(self.output_dir)  # noqa: PTH111 - Path raises for an unknown user
        if not self.push_to_hub:
            self.note_unused("without --push_to_hub", "hub_model_id")

    @property
    def repository(self) -> str:
        """Where `--push_to_hub` uploads to. The owner is known once the upload has begun."""
        return self.hub_repository or self.hub_model_id or Path(self.output_dir).resolve().name

    @property
    def data_encoding(self) -> str | None:
        """The encoding of the data's files that are not Unicode."""
        return self.text_encoding or ("cp1252" if self.data_rules == 1 else None)

    @classmethod
    def checkpoint_wanted(cls, values: Mapping[str, Any]) -> str | None:
        """Tell from the fields' values, before there are options, what the run is to resume from."""
        return values["resume_from_checkpoint"]

    def memory_savers(self, half: str = "bf16") -> list[Saver]:
        """List the flags that this run could still set, the least costly first. `half` is what suits its card."""
        values, savers = vars(self), (Saver("mixed_precision", half, Cost.NONE), *self.MEMORY_SAVERS)
        own = (item for item in savers if item.name in values and (not item.beside or values.get(item.beside)))
        return sorted((item for item in own if item.improves_on(values[item.name])), key=lambda item: item.cost)

    def resolve_length(self, steps_per_epoch: int) -> dict[str, Any]:
        """Decide a length that depends on the data."""
        return {}

    @property
    def watches_eval_loss(self) -> bool:
        return self.keep_best or self.early_stopping_patience is not None

    def require_evaluations(self, remedy: str) -> None:
        """Call this for a run that will measure no eval_loss."""
        if self.watches_eval_loss:
            asked = "load_best_model_at_end" if self.load_best_model_at_end else "keep_best"
            flag = self.flag("early_stopping_patience" if self.early_stopping_patience else asked)
            raise InputError(f"{flag} goes by eval_loss, which this run does not measure. {remedy}")

    def tracker_key(self, metric: str) -> str:
        """Name a column of metrics.jsonl as this trainer's dashboards expect it."""
        return "train_loss" if metric == "loss" else metric

    @property
    def forces_cpu(self) -> bool:
        return False

    def compiler(self, backend: str | None, mode: str) -> tuple[str | None, str]:
        """Choose the backend and the mode of torch.compile, given the launcher's."""
        return backend, mode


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
    base_lora: str | None = option(
        None, "A frozen adapter that acts only in training, such as one that undoes a model's distillation."
    )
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
