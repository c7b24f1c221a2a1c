"""The options that the image trainers share."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, ClassVar

from PIL import ImageColor

from steadytrain.core.console import say, warn
from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import Ignored, option
from steadytrain.core.options.memory import Cost, Saver
from steadytrain.core.options.optimizer import OptimizerOptions
from steadytrain.core.options.shared import AdapterOptions, CacheOptions, RunOptions
from steadytrain.core.options.suggestions import unknown_flags_message
from steadytrain.diffusion.kohya.flags import KOHYA_ANSWERS
from steadytrain.diffusion.prompt_files import names_prompt_file, with_files_read

INTERPOLATIONS = ("bicubic", "bilinear", "box", "hamming", "lanczos", "nearest", "nearest_exact")
TIMESTEP_SCALE = 1000
NOT_FOR_STREAMS = {
    "aspect_buckets": "buckets are planned from the sizes of all images",
    "eval_fraction": "the held-out images are chosen from the whole set. Use --eval_data_dir",
    "max_train_samples": "the subset is chosen from the whole set. --max_train_steps limits the run",
    "folder_repeats": "a stream shows each sample once in a pass",
    "cache_latents": "a stream's latents are not cached",
}


@dataclass(kw_only=True)
class BaseModelOptions(CacheOptions):
    """The base model."""

    pretrained_model_name_or_path: str = option(MISSING, "A Hub name, a pipeline folder or one .safetensors file.")
    revision: str | None = option(None, "Branch, tag or commit of a model on the Hub.")
    variant: str | None = option(None, "Which of the model's weight files to read, such as fp16.")
    single_file_config: str | None = option(None, "Hub name or folder with the configs and parts that a file lacks.")

    no_cache: bool = option(False, "Encode images and captions anew at every step.", group="Downloads and the cache")

    resolution = 0  # of the run that trains on this model or has trained on it, if there is one
    # Whether the weights that are resumed or sampled were trained on this base, with its official configs.
    base_is_recorded: ClassVar[bool] = False

    def resolve(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        was, now = str(earlier.get("pretrained_model_name_or_path")), self.pretrained_model_name_or_path
        is_recorded = Path(was).name == Path(now).name and not earlier.get("single_file_config")
        return super().resolve(earlier) | {"base_is_recorded": is_recorded}


@dataclass(kw_only=True)
class DenoisingModelOptions(BaseModelOptions):
    """The base model."""

    IGNORED_FLAGS: ClassVar[Mapping[str, str | Ignored]] = {
        "enable_xformers_memory_efficient_attention": Ignored("torch's attention already saves that memory")
    }

    prediction_type: str | None = option(
        None,
        "What the model learns to output. The scheduler's setting holds otherwise.",
        choices=("epsilon", "v_prediction"),
    )
    zero_terminal_snr: bool = option(False, "Rescale the noise schedule to end in pure noise. Needs v_prediction.")
    clip_skip: int = option(1, "SD reads its text encoder at this layer from the end; 1 is the last.", at_least=1)
    max_token_length: int | None = option(
        None, "Tokens of a caption that CLIP reads, 75 at a time: 150 or 225. Else 75.", at_least=75, at_most=225
    )


@dataclass(kw_only=True)
class TextEncoderOptions(OptimizerOptions):
    """The text encoders."""

    train_text_encoder: bool = option(False, "Adapt the CLIP encoders as well.")
    text_encoder_lr: float | None = option(None, "Their learning rate; else --learning_rate.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.train_text_encoder:
            self.note_unused("without --train_text_encoder", "text_encoder_lr")
        elif self.uses_prodigy:
            self.note_unused("with Prodigy", "text_encoder_lr")

    def group_settings(self, role: str) -> dict[str, Any]:
        has_own_rate = role.startswith("text_encoder") and self.text_encoder_lr and not self.uses_prodigy
        return {"lr": self.text_encoder_lr, "unscaled": True} if has_own_rate else {}


@dataclass(kw_only=True)
class ImageOptions(RunOptions, BaseModelOptions):
    """Images and captions."""

    FOREIGN_FLAGS: ClassVar[Mapping[str, tuple[str, str]]] = KOHYA_ANSWERS | dict.fromkeys(
        ("class_data_dir", "class_prompt", "with_prior_preservation"),
        ("", "Only the DreamBooth trainers take regularisation images."),
    )
    MEMORY_SAVERS: ClassVar[tuple[Saver, ...]] = (
        *RunOptions.MEMORY_SAVERS,
        Saver("no_cache", False, Cost.NONE),
        Saver("sample_batch_size", 1, Cost.NONE, beside="with_prior_preservation"),
        Saver("foreach_ema", False, Cost.TIME),
        Saver("offload_ema", True, Cost.TIME, beside="use_ema"),
        Saver("offload_modulation", True, Cost.TIME),
        Saver("resolution", 768, Cost.RESULT),
        Saver("resolution", 512, Cost.RESULT),
    )
    AFTER_RUNNING_OUT: ClassVar[str] = "--dry_run shows which flags fit each card."
    IGNORED_FLAGS: ClassVar[Mapping[str, str | Ignored]] = {
        "no_memory_check": Ignored("only --dry_run forecasts memory")
    }

    dataset_name: str | None = option(
        None, "A data set on the Hub or on disk.", replaces=("instance_data_dir", "train_data_dir")
    )
    dataset_config_name: str | None = option(None, "Which of that data set's configurations to use.")
    image_column: str = option("image", "The column with the images.")
    caption_column: str | None = option("text", "The column with a caption, or a list to draw one from.")
    caption_dropout: float = option(0.0, "Chance of training on an empty caption instead.", at_least=0, at_most=1)
    caption_prefix: str | None = option(None, "Text to put before every caption, such as a trigger word.")
    caption_lines: str | None = option(
        None,
        "What the lines of a caption are: 'tags', whole 'captions' to draw one from, or 'one' text.",
        choices=("tags", "captions", "one"),
    )
    shuffle_caption: bool = option(False, "Put the parts between a caption's commas in a new order each time.")
    keep_tokens: int = option(0, "How many of those parts stay in front.", at_least=0)
    folder_repeats: bool | None = option(None, "Show the images in a folder 10_name ten times, by default as 'name'.")
    masked_loss: bool = option(False, "Weigh the loss by each image's alpha channel and its NAME-masklabel.png.")
    resolution: int = option(512, "Side of the square that the model sees, in pixels.", at_least=1, at_most=16384)
    aspect_buckets: bool = option(
        False, "Keep each image's shape, at about the area of that square.", replaces=("use_aspect_ratio_buckets",)
    )
    center_crop: bool = option(False, "Crop in the middle, rather than at a new place each time.")
    crop_places: int = option(
        8, "Evenly spaced places to crop at, so that crops recur and are cached; 0 for any.", at_least=0, formerly=0
    )
    random_flip: bool = option(False, "Mirror half of the images left to right.")
    image_interpolation_mode: str = option("lanczos", "The filter for resizing.", choices=INTERPOLATIONS)
    background_color: str = option("white", "What shows through transparency: a name or #rrggbb.")
    skip_bad_samples: bool = option(False, "Train without broken, missing or uncaptioned images, rather than stop.")
    dry_run: bool = option(
        False, "Check the data, print the plan, draw a contact sheet, forecast memory and stop.", per_launch=True
    )
    cache_latents: bool = option(False, "Give each image one fixed crop, so that all its latents can be cached.")

    min_timestep: int = option(
        0, "Train from this timestep up; 0 is a clean image.", at_least=0, group="The range of noise"
    )
    max_timestep: int = option(TIMESTEP_SCALE, "Train up to this one; 1000 is pure noise.", at_most=TIMESTEP_SCALE)

    eval_steps: int | None = option(
        None, "Steps between measurements of eval_loss at fixed noise.", at_least=1, group="Seeing whether it learns"
    )
    eval_data_dir: str | None = option(
        None, "A folder of held-out images for eval_loss.", replaces=("eval_fraction", "eval_split")
    )
    eval_fraction: float | None = option(
        None, "Share of the images to hold out for eval_loss.", above=0, below=1, replaces=("eval_data_dir",)
    )
    eval_split: str | None = option(
        None,
        "What picks that share: each 'image' itself, or its 'position'. A resumed run keeps its way.",
        choices=("image", "position"),
    )
    validation_prompt: str | None = option(
        None, "A prompt to generate sample images for.", group="Sample images", per_launch=True
    )
    validation_prompts: list[str] | None = option(None, "Several such prompts, or a .txt file with one a line.")
    num_validation_images: int = option(4, "Sample images for each prompt.", at_least=0, at_most=1000)
    validation_epochs: int = option(1, "Epochs between rounds of sample images; with 0, only the last is made.")
    validation_steps: int | None = option(None, "Steps between those rounds; replaces the epochs.", at_least=1)
    validation_inference_steps: int = option(30, "Denoising steps for each sample image.", at_least=1, at_most=10_000)
    validation_negative_prompt: str | None = option(None, "What guidance steers the sample images away from.")
    validation_guidance_scale: float | None = option(None, "Their guidance; else the pipeline's default.", at_least=0)
    validation_width: int | None = option(None, "Their width. One side alone gives a square.", above=0, at_most=16384)
    validation_height: int | None = option(None, "Their height.", above=0, at_most=16384)
    validation_at_start: bool = option(False, "Also draw them before the first step, to compare with the base model.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_timestep >= self.max_timestep:
            raise InputError(f"--min_timestep {self.min_timestep} must be below --max_timestep {self.max_timestep}.")
        if self.dry_run:
            self.note_unused("in a dry run", "push_to_hub")
            self.push_to_hub = False
        self._check_data()
        self._check_evaluation()
        self._read_prompt_files()
        self._check_sampling()

    def _check_data(self) -> None:
        if self.no_cache and self.cache_latents:
            raise InputError("--cache_latents and --no_cache contradict each other. Drop one.")
        if self.crop_places == 1:
            raise InputError("--crop_places takes 2 or more, or 0 for any place. For one place, pass --center_crop.")
        if self.has_fixed_crops:
            self.note_unused("where each image has one crop", "crop_places")
        if not self.dataset_name:
            if (self.dataset_config_name or "").lower().endswith((".toml", ".json")):  # kohya's flag abbreviates ours
                raise InputError(f"There is {unknown_flags_message(['--dataset_config'], (), KOHYA_ANSWERS, '--')}")
            self.note_unused("without --dataset_name", "dataset_config_name")
        if not self.shuffle_caption:
            self.note_unused("without --shuffle_caption", "keep_tokens")
        try:
            ImageColor.getrgb(self.background_color)
        except ValueError:
            raise InputError(f"--background_color takes a name or #rrggbb, not {self.background_color!r}.") from None

    def _check_evaluation(self) -> None:
        if self.eval_data_dir and self.eval_fraction:
            raise InputError("Give --eval_data_dir or --eval_fraction, not both.")
        if not self.eval_fraction:
            self.note_unused("without --eval_fraction", "eval_split")
        if not (self.eval_data_dir or self.eval_fraction):
            if not self.eval_steps:
                self.require_evaluations("Hold some images out with --eval_fraction or --eval_data_dir.")
            elif self.watches_eval_loss:
                warn("The best step is chosen on training images, which hide overfitting. Add --eval_fraction 0.1.")

    def _read_prompt_files(self) -> None:
        first = [self.validation_prompt] if isinstance(self.validation_prompt, str) else self.validation_prompt or []
        if any(map(names_prompt_file, prompts := first + (self.validation_prompts or []))):
            self.validation_prompt = None
            self.validation_prompts = with_files_read(prompts, "--validation_prompts", self.text_encoding)

    def _check_sampling(self) -> None:
        if not self.sample_prompts and not self.final_prompts:
            unused = ("num_validation_images", "validation_epochs", "validation_steps", "validation_inference_steps")
            settings = ("negative_prompt", "guidance_scale", "width", "height", "at_start")
            self.note_unused("without --validation_prompt", *unused, *(f"validation_{name}" for name in settings))
        elif self.validation_steps:
            self.note_unused("beside --validation_steps", "validation_epochs")
        elif self.validation_epochs < 0:
            say(
                f"--validation_epochs {self.validation_epochs} acts as {-self.validation_epochs}, as it does in "
                "diffusers' scripts. With 0, samples are made only at the end."
            )

    def resolve(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        decided = super().resolve(earlier)
        if self.eval_fraction and self.eval_split is None:
            was = earlier.get("eval_fraction") and earlier.get("eval_split", "position")
            decided["eval_split"] = was or "image"
        return decided

    @property
    def has_fixed_crops(self) -> bool:
        return self.center_crop or self.cache_latents

    @property
    def sample_prompts(self) -> list[str]:
        first = [] if self.validation_prompt is None else [self.validation_prompt]
        return first + (self.validation_prompts or [])

    @property
    def final_prompts(self) -> list[str]:
        """Those for the samples of the finished run."""
        return self.sample_prompts

    @property
    def subject_prompt(self) -> str | None:
        """What an image without a caption is trained with, for a trainer that has such a prompt."""
        return None

    @property
    def reads_caption_files(self) -> bool:
        """Whether any captions that the data has are read although no `caption_column` is named."""
        return False

    @property
    def hint_column(self) -> str | None:
        """The column of images that a pipeline will be given, which are therefore read as diffusers reads them."""
        return None

    @property
    def bucket_list(self) -> list[tuple[int, int]]:
        """The widths and heights to train at, if they are not to follow from the resolution."""
        return []


@dataclass(kw_only=True)
class ImageAdapterOptions(AdapterOptions):
    """The adapter."""

    export_kohya: bool = option(
        False, "Also write the result and each checkpoint to kohya/, for ComfyUI and A1111.", per_launch=True
    )
    export_precision: str | None = option(
        None, "The type of those files; else fp32.", choices=("fp32", "fp16", "bf16"), per_launch=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.export_kohya and not self.kohya_copy:
            self.note_unused("without --export_kohya", "export_precision")

    @property
    def kohya_copy(self) -> str | None:
        """A further name for that file in the output folder, for a trainer whose users expect one."""
        return None


@dataclass(kw_only=True)
class TextToImageOptions(ImageOptions, DenoisingModelOptions):
    """Text-to-image training."""

    train_data_dir: str | None = option(
        None, "A folder of images, with a metadata table or .txt captions.", replaces=("dataset_name",)
    )
    max_train_samples: int | None = option(None, "Train on only this many images, picked by the seed.", at_least=1)
    streaming: bool = option(False, "Read --dataset_name as the run goes on, with no download first.")
    shuffle_buffer: int = option(1000, "How many samples of a stream are held in memory to shuffle them.", at_least=1)
    snr_gamma: float | None = option(None, "Min-SNR weighting: cap the ratio at this value, commonly 5.", above=0)
    noise_offset: float = option(0.0, "Strength of noise that shifts a whole channel, for very dark or bright images.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset_name is None and self.train_data_dir is None:
            raise InputError("There is nothing to train on. Give --train_data_dir or --dataset_name.")
        if self.streaming:
            self._check_streaming()
        else:
            self.note_unused("without --streaming", "shuffle_buffer")

    def _check_streaming(self) -> None:
        if self.dataset_name is None:
            raise InputError("--streaming reads --dataset_name: a data set on the Hub, or a folder of shards.")
        for name, reason in NOT_FOR_STREAMS.items():
            if getattr(self, name):
                raise InputError(f"{self.flag(name)} does not work with --streaming: {reason}.")
        if self.eval_data_dir and not self.eval_steps:
            raise InputError("A stream has no epochs after which to measure eval_loss. Give --eval_steps.")
        if self.sample_prompts and not self.validation_steps and self.validation_epochs:
            say("A stream has no epochs, so without --validation_steps sample images are made only at the end.")
