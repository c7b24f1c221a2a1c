"""A base model that comes as one safetensors file: what its header tells, and its weights in a plain form."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from steadytrain.core.errors import InputError
from steadytrain.core.models.pretrained import GGUF_REMEDY, refuse_lfs_pointers
from steadytrain.diffusion.pretrained.quantized import FP8_SCALE, UNQUANTIZED_REMEDY, quantized_keys

USUAL_PREFIX = "model.diffusion_model."
DENOISER_PREFIXES = (USUAL_PREFIX, "diffusion_model.", "transformer.", "model.", "net.", "")
OTHER_PARTS = ("first_stage_model.", "vae.", "text_encoders.")
# What serves only to compute in fp8, and a norm that Z-Image's files hold and its model never applies.
_UNUSED = re.compile(r"(^|\.)(scaled_fp8|scale_input|input_scale|comfy_quant|norm_final\.weight)$")


class SingleFile:
    """Creating one reads only the header, and refuses what is no base model in any family."""

    def __init__(self, path: Path) -> None:
        self.path = path
        _require_safetensors(path)
        try:
            with safe_open(path, "pt") as file:
                slices = {key: file.get_slice(key) for key in file.offset_keys() if not _UNUSED.search(key)}
                self.shapes: dict[str, list[int]] = {key: part.get_shape() for key, part in slices.items()}
                self.dtypes: dict[str, str] = {key: part.get_dtype() for key, part in slices.items()}
                self.metadata: dict[str, str] = file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is not a whole safetensors file ({error}). Download it again.") from error
        if self.holds("lora_down.", "lora_A.", "lora.down.", "lokr_w1", "hada_w1"):
            raise InputError(
                f"{path} is an adapter, not a base model. Name the model that it was trained on. "
                "Only the LoRA trainers continue from an adapter, with --init_lora."
            )
        self.scales = {FP8_SCALE.sub(".weight", key): key for key in self.shapes if FP8_SCALE.search(key)}
        if key := next((key for key in quantized_keys(self.dtypes) if not self._is_plain_scale(key)), None):
            raise InputError(f"{path} is quantized in another form than fp8 (it holds {key}). {UNQUANTIZED_REMEDY}")
        for key in self.scales.values():
            del self.shapes[key], self.dtypes[key]
        self.prefix = next(start for start in DENOISER_PREFIXES if not start or self.begins(start))

    def holds(self, *fragments: str) -> bool:
        return any(fragment in key for key in self.shapes for fragment in fragments)

    def begins(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self.shapes)

    @property
    def denoiser_keys(self) -> list[str]:
        return [key for key in self.shapes if key.startswith(self.prefix) and not key.startswith(OTHER_PARTS)]

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest type that loses nothing: float32 would double the memory and the disk space of most files."""
        stored = {kind for key, kind in self.dtypes.items() if key.endswith((".weight", ".bias")) and kind[:2] != "F8"}
        return torch.float16 if stored <= {"F16"} else torch.bfloat16 if stored == {"BF16"} else torch.float32

    def read(self, keys: Collection[str], dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Map tensors from the disk. Those in fp8 or with a scale become the weights that they stand for."""
        tensors = {}
        with safe_open(self.path, "pt") as file:
            for key in keys:
                tensor = file.get_tensor(key)
                if key in self.scales:
                    scale = file.get_tensor(self.scales[key]).float().reshape(-1, *[1] * (tensor.dim() - 1))
                    tensor = (tensor.float() * scale).to(dtype)
                tensors[key] = tensor.to(dtype) if self.dtypes[key].startswith("F8") else tensor
        return tensors

    def require_size_of(self, denoiser: torch.nn.Module, config: str) -> None:
        """diffusers passes over the layers that a config lacks, such as the guidance input of a distilled model."""
        held = sum(math.prod(self.shapes[key]) for key in self.denoiser_keys)
        if held != (described := sum(tensor.numel() for tensor in denoiser.state_dict().values())):
            raise InputError(
                f"{self.path} holds a model of {held:,} weights, and the configs of {config} describe one of "
                f"{described:,}. Set --single_file_config to the repository or folder of the model that it comes from."
            )

    def load_denoiser(self, kind: Any, config: Path, dtype: torch.dtype) -> Any:
        """Let diffusers translate the tensors for a model of this class. `config` is the folder of its config."""
        tensors = {self._original_name(key): value for key, value in self.read(self.denoiser_keys, dtype).items()}
        try:
            return kind.from_single_file(tensors, config=str(config), torch_dtype=dtype)
        except (KeyError, IndexError, ValueError, NotImplementedError) as error:  # the last for a weight left empty
            raise InputError(
                f"{self.path} cannot be loaded as the {kind.__name__} of --single_file_config: {error!r}"
            ) from error

    def _original_name(self, key: str) -> str:
        """Later releases of ComfyUI renamed the scales of FLUX's norms, and diffusers knows the first names."""
        return re.sub(r"(\.norm\.(query|key)_norm)\.weight$", r"\1.scale", key.removeprefix(self.prefix))

    def _is_plain_scale(self, key: str) -> bool:
        """Tell a factor for a whole weight, or one for each of its rows, from the scales of blocks."""
        weight = self.shapes.get(FP8_SCALE.sub(".weight", key))
        is_float = self.dtypes[key] in ("F32", "F16", "BF16")
        shapes = ([], [1], [1, 1], weight[:1], [*weight[:1], 1]) if weight else ()
        return bool(FP8_SCALE.search(key)) and is_float and self.shapes[key] in shapes


@dataclass(frozen=True)
class SingleFileLayout:
    """How a family's original files name their tensors."""

    marks: tuple[str, ...]  # each occurs in some key
    # How the keys of each further part of the pipeline begin. Without any, the file gives the denoiser alone.
    parts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    foreign_marks: tuple[str, ...] = ()  # none of these occurs
    optional_parts: tuple[str, ...] = ()  # text encoders that the pipeline can do without
    # Given the converted pipeline and the file, mends what diffusers misreads.
    mend: Callable[[Any, SingleFile], None] | None = None
    # Given the keys and the header's metadata, returns what they say of the scheduler's config, or refuses the file.
    schedule: Callable[[Collection[str], Mapping[str, str]], dict[str, Any]] | None = None
    mirrors: dict[str, str] = field(default_factory=dict)  # for repositories that diffusers names and that are gone
    # Tells whether models with this file's layers were published for either prediction type.
    predicts_either: Callable[[SingleFile], bool] | None = None
    first_and_last: tuple[str, str] | None = None  # the weights that take the denoiser's input and give its output
    usual_config: str | None = None  # a repository to name as an example

    def fits(self, file: SingleFile) -> bool:
        return all(map(file.holds, self.marks)) and not file.holds(*self.foreign_marks)

    def extra_channels(self, file: SingleFile) -> int:
        """Count the inputs beyond the latents, which a model for inpainting or editing has."""
        first, last = (file.shapes.get(file.prefix + key) for key in self.first_and_last or ("", ""))
        return first[1] - last[0] if first and last else 0

    def declared_schedule(self, file: SingleFile) -> dict[str, Any]:
        return self.schedule(file.shapes, file.metadata) if self.schedule else {}


def _require_safetensors(path: Path) -> None:
    refuse_lfs_pointers([path])
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{path} is a GGUF file. {GGUF_REMEDY}")
    if path.suffix.lower() in (".ckpt", ".pt", ".pth", ".bin"):
        raise InputError(
            f"{path} is not a .safetensors file. Pickled models such as .ckpt can run code when they load, and are "
            "refused. Use the model's .safetensors version, or a diffusers folder."
        )
    if path.suffix.lower() not in (".safetensors", ".sft"):
        raise InputError(f"{path} is no .safetensors or .sft file. Name such a file, or a pipeline's folder.")
