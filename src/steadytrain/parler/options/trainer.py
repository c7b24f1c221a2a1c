"""The Parler-TTS trainer's flags, which keep the names and defaults of parler-tts's own."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from accelerate.utils import DynamoBackend

from steadytrain.core.checkpoints.names import CHECKPOINT_NAME, OPTIONS_FILE
from steadytrain.core.console import say
from steadytrain.core.errors import InputError, import_extra
from steadytrain.core.options.fields import Ignored, option
from steadytrain.core.options.memory import Cost, Saver
from steadytrain.core.options.shared import MOST_STEPS, AdapterOptions, RunOptions
from steadytrain.parler.modeling.tensors import PretrainedFiles, holds_model_weights
from steadytrain.parler.options.data import SpeechDataOptions, same_place
from steadytrain.parler.options.inherited_flags import PARLER_IGNORED_FLAGS, PARLER_REFUSED_FLAGS

PRECISION_OF_DTYPE = {"float32": "no", "float16": "fp16", "bfloat16": "bf16"}
ADAMW_OPTIM_NAMES = ("adamw_torch", "adamw_torch_fused", "adamw_hf")
EIGHT_BIT_OPTIM_NAMES = ("adamw_bnb_8bit", "adamw_8bit")


@dataclass(kw_only=True)
class ParlerOptions(AdapterOptions, RunOptions, SpeechDataOptions):
    """Flags in the manner of transformers' Trainer."""

    FLAG_NAMES: ClassVar[Mapping[str, str]] = {
        "train_batch_size": "per_device_train_batch_size",
        "max_train_steps": "max_steps",
        "lr_scheduler": "lr_scheduler_type",
        "lr_warmup_steps": "warmup_steps",
        "adam_weight_decay": "weight_decay",
        "checkpointing_steps": "save_steps",
        "checkpoints_total_limit": "save_total_limit",
        "tracker_project_name": "wandb_project",
        "tracker_run_name": "wandb_run_name",
        "mixed_precision": "dtype",
        "allow_tf32": "tf32",
    }
    CAN_SHARD: ClassVar[bool] = False
    IGNORED_FLAGS: ClassVar[Mapping[str, str | Ignored]] = PARLER_IGNORED_FLAGS
    REFUSED_FLAGS: ClassVar[Mapping[str, str]] = PARLER_REFUSED_FLAGS
    MEMORY_SAVERS: ClassVar[tuple[Saver, ...]] = (
        Saver("use_lora", True, Cost.RESULT),
        Saver("freeze_text_encoder", True, Cost.RESULT),
        *RunOptions.MEMORY_SAVERS,
        Saver("audio_encoder_per_device_batch_size", 1, Cost.TIME),
        Saver("max_duration_in_seconds", 20, Cost.RESULT),
    )

    max_train_steps: int | None = option(
        -1, "Optimizer steps in the whole run; -1 leaves it to the epochs.", at_most=MOST_STEPS
    )
    report_to: list[str] | str | None = option(None, "Trackers: tensorboard (if unset), wandb and so on; all; or none.")  # type: ignore[assignment]
    mixed_precision: str | None = option(
        None,
        "Precision of the forward pass. Without it, accelerate's setting holds.",
        choices=(*PRECISION_OF_DTYPE, *PRECISION_OF_DTYPE.values()),
        replaces=("fp16", "bf16"),
    )

    optim: str = option("adamw_torch", "adamw_torch, or adamw_bnb_8bit, which is short for --use_8bit_adam.")
    fp16: bool = option(False, "Short for --dtype float16.", replaces=("mixed_precision", "bf16"))
    bf16: bool = option(False, "Short for --dtype bfloat16.", replaces=("mixed_precision", "fp16"))
    warmup_ratio: float = option(
        0.0, "--warmup_steps as a share of the run.", at_least=0, at_most=1, replaces=("lr_warmup_steps",)
    )
    overwrite_output_dir: bool = option(
        False, "Start afresh, and not from the output folder's newest checkpoint.", per_launch=True
    )
    torch_compile: bool = option(
        False, "Compile the whole model, as accelerate's --dynamo_backend does.", per_launch=True
    )
    torch_compile_backend: str | None = option(None, "The backend for that, instead of inductor.", per_launch=True)
    torch_compile_mode: str | None = option(
        None, "Its mode.", choices=("default", "reduce-overhead", "max-autotune"), per_launch=True
    )
    use_cpu: bool = option(False, "Train on the CPU although there is a GPU.", per_launch=True)

    model_name_or_path: str = option(
        dataclasses.MISSING, "A Parler-TTS model: a folder, or a name on the Hub.", group="The model"
    )
    model_revision: str = option("main", "The branch, tag or commit to fetch.")
    token: str | None = option(None, "Hub access token, for private models and data sets.", secret=True)
    description_tokenizer_name: str | None = option(None, "Another tokenizer for descriptions than the model's.")
    prompt_tokenizer_name: str | None = option(None, "Another tokenizer for the spoken words than the model's.")
    feature_extractor_name: str | None = option(None, "A feature extractor, whose rate is checked against the codec's.")
    freeze_text_encoder: bool = option(False, "Train without changing T5, which saves much time and memory.")
    use_lora: bool = option(False, "Train only an adapter on the decoder. A merged model is saved beside it.")
    adapter_only_checkpoints: bool = option(False, "Leave that merged model out of checkpoints. The result has it.")
    codebook_weights: list[float] | None = option(None, "The weight of each codebook in the loss.", at_least=0)
    pad_token_id: int | None = option(None, "Replaces the config's decoder input for padding.", at_least=0)
    decoder_start_token_id: int | None = option(None, "Replaces the config's first decoder input.", at_least=0)

    do_train: bool | None = option(None, "Train. This is implied, unless --do_eval is given.", group="Evaluation")
    do_eval: bool = option(False, "Measure the loss on held-out data.")
    eval_steps: int | None = option(None, "Steps between evaluations, instead of one an epoch.", at_least=1)
    metric_for_best_model: str | None = option(None, "What decides the best weights. It can only be eval_loss.")
    greater_is_better: bool | None = option(None, "It can only be false, as a lower loss is better.")
    eval_on_start: bool = option(False, "Also evaluate before the first step.")
    per_device_eval_batch_size: int = option(8, "Held-out clips that one device works on at a time.", at_least=1)
    predict_with_generate: bool = option(
        False, "Also speak the held-out texts, save the sound and score it.", group="Generated speech", per_launch=True
    )
    eval_generation_steps: int | None = option(None, "Steps between those, instead of every evaluation.", at_least=1)
    do_sample: bool = option(True, "Draw each token at random, rather than take the likeliest.")
    temperature: float = option(1.0, "Above 1 makes the draws bolder, below 1 more careful.", above=0)
    max_length: int = option(2580, "The most steps to generate; 86 make a second.", at_least=2)
    asr_model_name_or_path: str = option("distil-whisper/distil-large-v2", "The Whisper model behind the WER.")
    compute_clap_similarity_metric: bool = option(True, "Score how well the sound fits its description.")
    clap_model_name_or_path: str = option("laion/larger_clap_music_and_speech", "The CLAP model for that score.")
    compute_noise_level_metric: bool = option(True, "Tell clean speech from noisy. Needs torchaudio.")
    noise_level_to_compute_clean_wer: float = option(25, "The SI-SDR, in decibels, from which speech counts as clean.")

    def __post_init__(self) -> None:
        if (self.checkpoints_total_limit or 0) <= 0:  # as in transformers, that keeps them all
            self.checkpoints_total_limit = None
        self._resolve_tasks()
        super().__post_init__()
        if not self.use_lora:
            self.note_unused("without --use_lora", "adapter_only_checkpoints", *AdapterOptions.__annotations__)
        if self.codebook_weights and not any(self.codebook_weights):
            raise InputError("--codebook_weights are all zero, so nothing would be learned. Raise at least one.")
        self._resolve_evaluation()
        if self.dry_run:
            self.note_unused("in a dry run", "push_to_hub")
            self.push_to_hub = False
        if self.optim in EIGHT_BIT_OPTIM_NAMES:
            import_extra("bitsandbytes", f"--optim {self.optim}")
        elif self.optim not in ADAMW_OPTIM_NAMES:
            say(f"--optim {self.optim} is ignored, as in parler-tts. --optimizer chooses another than AdamW.")
        if not (self.do_train or self.do_eval or self.preprocessing_only):
            raise InputError("--do_train is false and --do_eval is not given, so there is nothing to do.")
        if not (self.train_dataset_name or self.save_to_disk or (self.eval_dataset_name and not self.do_train)):
            raise InputError("--train_dataset_name is required: name a folder of sound files, or a data set.")
        if not self.do_train:
            self.max_train_steps = 0
        elif self.max_train_steps is not None and self.max_train_steps < 0:
            self.max_train_steps = None
        if not isinstance(self.report_to, str):
            self.report_to = "tensorboard" if self.report_to is None else ",".join(self.report_to) or "none"
        self.hub_token = self.hub_token or self.token
        self.freeze_text_encoder |= self.use_lora

        asked = {self.mixed_precision, self.fp16 and "fp16", self.bf16 and "bf16"}
        precisions = {PRECISION_OF_DTYPE.get(name, name) for name in asked if isinstance(name, str)}
        if len(precisions) > 1:
            raise InputError("--dtype, --fp16 and --bf16 disagree. Give only --dtype.")
        self.mixed_precision = precisions.pop() if precisions else None
        self.fp16 = self.bf16 = False  # so that options.json states the precision once, and --dtype can override it

        if self.lr_warmup_steps:
            self.note_unused("beside --warmup_steps", "warmup_ratio")
        if self.torch_compile_backend and self.torch_compile_backend.upper() not in DynamoBackend.list():
            raise InputError(f"--torch_compile_backend must be one of {', '.join(DynamoBackend.list()).lower()}.")

        if self.trains:
            self._resolve_training_folder()
        elif not self.preprocessing_only:
            self._resolve_evaluation_folder()

    @classmethod
    def checkpoint_wanted(cls, values: Mapping[str, Any]) -> str | None:
        """A command that trains continues the run in its folder unasked."""
        trains = not values["do_eval"] if values["do_train"] is None else values["do_train"]
        is_unasked = trains and not (values["overwrite_output_dir"] or values["preprocessing_only"])
        return values["resume_from_checkpoint"] or ("latest" if is_unasked else None)

    @property
    def trains(self) -> bool:
        return bool(self.do_train) and not self.preprocessing_only

    @property
    def forces_cpu(self) -> bool:
        return self.use_cpu

    def resolve(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        decided = super().resolve(earlier)
        if self.base_lora and not self.use_lora:
            raise InputError("--base_lora needs --use_lora.")
        if self.init_lora and not self.use_lora and not earlier:
            raise InputError("--init_lora needs --use_lora. Without it, the run would not start from that adapter.")
        if self.optim in EIGHT_BIT_OPTIM_NAMES and self.optimizer.lower() == "adamw" and not self.use_8bit_adam:
            # Early runs ignored the flag, and their optimizer's state is of no use to the other kind.
            if earlier and not earlier.get("use_8bit_adam") and earlier.get("optim", self.optim) == self.optim:
                say(f"--optim {self.optim} has no effect on this run, which began with the usual AdamW.")
            else:
                decided["use_8bit_adam"] = True
        return decided

    def warmup_steps(self, total_steps: int) -> int:
        return self.lr_warmup_steps or math.ceil(self.warmup_ratio * total_steps)

    def compiler(self, backend: str | None, mode: str) -> tuple[str | None, str]:
        if self.torch_compile_backend:
            backend = None if self.torch_compile_backend.lower() == "no" else self.torch_compile_backend.lower()
        elif self.torch_compile or self.torch_compile_mode:
            backend = backend or "inductor"
        return backend, self.torch_compile_mode or mode

    def _resolve_tasks(self) -> None:
        if self.do_train is None:
            self.do_train = not self.do_eval
            if self.do_eval:
                say("With --do_eval and without --do_train, the run only evaluates.")
        self.do_eval |= bool(self.eval_fraction)
        if not self.do_eval:
            self.note_unused("without --do_eval", "eval_steps", "eval_on_start", "predict_with_generate")
        if not (self.do_train and self.do_eval) and (self.load_best_model_at_end or self.early_stopping_patience):
            self.note_unused("without both --do_train and --do_eval", "load_best_model_at_end")
            self.load_best_model_at_end = False

    def _resolve_evaluation(self) -> None:
        if not self.load_best_model_at_end:
            self.note_unused("without --load_best_model_at_end", "metric_for_best_model", "greater_is_better")
        elif self.metric_for_best_model not in (None, "loss", "eval_loss") or self.greater_is_better:
            flag = "--greater_is_better" if self.greater_is_better else "--metric_for_best_model"
            raise InputError(
                f"{flag} is not supported: the best model is that with the lowest eval_loss. Leave the flag out. "
                "To go by another metric, look it up in metrics.jsonl and take that step's checkpoint."
            )
        if not self.predict_with_generate:
            self.note_unused("without --predict_with_generate", "eval_generation_steps")
        if not self.do_eval:
            self.require_evaluations("Hold some clips out with --eval_fraction, or add --do_train --do_eval.")
        elif not self.do_train:
            self.note_unused("without --do_train", "keep_best", "early_stopping_patience")
            self.keep_best, self.early_stopping_patience = False, None

    def _resolve_training_folder(self) -> None:
        if same_place(self.output_dir, self.model_name_or_path):
            raise InputError(
                f"--output_dir is the folder of --model_name_or_path, {self.model_name_or_path}. The result would "
                "replace the model that the run needs in order to resume. Choose another --output_dir; or, to "
                "continue the run in this one, name the model that it started from."
            )
        if not (self.resume_from_checkpoint or self.overwrite_output_dir) and self._folder_holds_a_run():
            self.resume_from_checkpoint = "latest"

    def _resolve_evaluation_folder(self) -> None:
        """An evaluation scores the model that was named, and leaves the records of any other run as they are."""
        if self.resume_from_checkpoint:
            raise InputError(
                "--resume_from_checkpoint needs --do_train. To evaluate a checkpoint, name it with "
                "--model_name_or_path instead."
            )
        self.note_unused("without --do_train", "overwrite_output_dir")
        if self._folder_holds_a_run() or Path(self.output_dir, OPTIONS_FILE).exists():
            places = (Path(self.output_dir, f"evaluation-{number}") for number in itertools.count(1))
            free = next(place for place in places if not place.exists())
            say(f"{self.output_dir} is in use, so the evaluation of {self.model_name_or_path} goes to {free}.")
            self.output_dir = str(free)

    def _folder_holds_a_run(self) -> bool:
        names = (path.name for path in Path(self.output_dir).glob("*"))
        return holds_model_weights(self.output_dir) or any(map(CHECKPOINT_NAME.fullmatch, names))

    @cached_property
    def model_files(self) -> PretrainedFiles:
        return PretrainedFiles(
            self.model_name_or_path, self.model_revision, self.cache_dir, self.token or self.hub_token
        )

    def tracker_key(self, metric: str) -> str:
        phase, name = ("eval", metric.removeprefix("eval_")) if metric.startswith("eval_") else ("train", metric)
        name = {"lr": "learning_rate", "seconds": "time"}.get(name, name)
        return f"codebook_{phase}/{name}" if name.startswith("codebook_") else f"{phase}/{name}"
