"""The flags that the DreamBooth trainers of FLUX, Qwen-Image and Z-Image share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import Ignored, option
from steadytrain.core.options.quantization import Quantization, read_bnb_config
from steadytrain.diffusion.families.flow import FlowModelOptions
from steadytrain.diffusion.objectives import FlowOptions
from steadytrain.diffusion.prompt_files import with_files_read
from steadytrain.diffusion.trainers.dreambooth import DreamBoothOptions


@dataclass(kw_only=True)
class FlowDreamBoothOptions(FlowOptions, DreamBoothOptions, FlowModelOptions):
    """This trainer."""

    IGNORED_FLAGS: ClassVar[Mapping[str, str | Ignored]] = dict.fromkeys(
        ("offload", "fsdp_text_encoder"), Ignored("the encoders leave memory once their work is cached")
    )
    REFUSED_FLAGS: ClassVar[Mapping[str, str]] = {
        "enable_npu_flash_attention": "nothing here runs on an NPU",
    }

    weighting_scheme: str = option(
        "none",
        "How noise levels are drawn or weighted.",
        choices=("sigma_sqrt", "logit_normal", "mode", "cosmap", "none"),
    )
    use_aspect_ratio_buckets: bool = option(False, "The same as --aspect_buckets.")
    aspect_ratio_buckets: str | None = option(None, "The buckets' sizes, each as height,width: '1024,1024;768,1360'.")
    final_validation_prompt: str | None = option(
        None, "The prompt for the samples of the finished adapter.", per_launch=True
    )
    skip_final_inference: bool = option(False, "Make no samples of the finished adapter.", per_launch=True)
    bnb_quantization_config_path: str | None = option(None, "A JSON file of bitsandbytes' settings for the base.")
    do_fp8_training: bool = option(
        False, "Multiply in 8-bit floats in the frozen blocks. Needs torchao and an RTX 40 or later."
    )

    lora_alpha: float | None = option(
        None, "The update is scaled by alpha / rank. Equals the rank if unset.", above=0, formerly=4
    )
    image_interpolation_mode: str = "bilinear"
    validation_inference_steps: int = 50

    def __post_init__(self) -> None:
        if (path := self.bnb_quantization_config_path) and self.quantize_base not in (None, self._bnb_config.kind):
            raise InputError(f"{path} asks for {self._bnb_config.kind}, and --quantize_base does not. Drop either.")
        self.quantize_base = self._bnb_config.kind if path else self.quantize_base
        self.aspect_buckets = self.aspect_buckets or self.use_aspect_ratio_buckets or bool(self.bucket_list)
        super().__post_init__()
        if self.do_fp8_training and self.quantize_base:
            raise InputError("--do_fp8_training needs the base model's own weights. Drop it, or the quantizing.")
        if self.skip_final_inference:
            self.note_unused("beside --skip_final_inference", "final_validation_prompt")

    @property
    def final_prompts(self) -> list[str]:
        if self.skip_final_inference:
            return []
        if self.final_validation_prompt is None:
            return self.sample_prompts
        return with_files_read([self.final_validation_prompt], "--final_validation_prompt", self.text_encoding)

    @property
    def bucket_list(self) -> list[tuple[int, int]]:
        pairs = [pair for pair in (self.aspect_ratio_buckets or "").split(";") if pair.strip()]
        matches = [re.fullmatch(r"\s*([0-9]{1,5})\s*,\s*([0-9]{1,5})\s*", pair) for pair in pairs]
        if not all(matches):
            raise InputError(f"--aspect_ratio_buckets takes 'height,width;...', not {self.aspect_ratio_buckets!r}.")
        return sorted({(int(match[2]), int(match[1])) for match in matches if match})

    @property
    def quantization(self) -> Quantization | None:
        return self._bnb_config if self.bnb_quantization_config_path else super().quantization

    @cached_property
    def _bnb_config(self) -> Quantization:
        return read_bnb_config(self.bnb_quantization_config_path or "", "--bnb_quantization_config_path")
