"""The frozen audio codec: transformers' `DacModel`, loaded from either layout that Parler-TTS checkpoints use."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn
from transformers import DacConfig, DacModel

from steadytrain.core.errors import NumericalError
from steadytrain.core.models.nonfinite import find_first_nonfinite
from steadytrain.parler.modeling.tensors import require_matching_tensors

WEIGHT_NORM_SPELLINGS = [
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
]
# The legacy wrapper numbers the parts of each block, where DacModel names them.
LEGACY_CODEC_BLOCKS = {
    "encoder": ["res_unit1", "res_unit2", "res_unit3", "snake1", "conv1"],
    "decoder": ["snake1", "conv_t1", "res_unit1", "res_unit2", "res_unit3"],
}
LEGACY_CODEC_UNIT = ["snake1", "conv1", "snake2", "conv2"]
LEGACY_CODEC_ENDS = {0: "conv1", 5: "snake1", 6: "conv2"}


def fold_weight_norm(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    folded = {name: tensor.float() for name, tensor in tensors.items()}
    for length_name, direction_name in WEIGHT_NORM_SPELLINGS:
        for layer in [name.removesuffix(length_name) for name in folded if name.endswith(length_name)]:
            if layer + direction_name in folded:
                length, direction = folded.pop(layer + length_name), folded.pop(layer + direction_name)
                folded[layer + "weight"] = direction * (length / direction.norm(dim=(1, 2), keepdim=True))
    return folded


def dac_model_name(legacy_name: str) -> str:
    """'model.encoder.block.1.block.0.block.3.bias' is DacModel's 'encoder.block.0.res_unit1.conv2.bias'."""
    match = re.fullmatch(
        r"model\.(encoder|decoder)\.\w+\.(\d)(?:\.block\.([0-4]))?(?:\.block\.([0-3]))?(\..+)", legacy_name
    )
    if match is None:
        return legacy_name.removeprefix("model.")
    side, stage, part, unit_part, tensor = match.groups()
    if part is None:
        return f"{side}.{LEGACY_CODEC_ENDS.get(int(stage), stage)}{tensor}"
    unit = "" if unit_part is None else f".{LEGACY_CODEC_UNIT[int(unit_part)]}"
    return f"{side}.block.{int(stage) - 1}.{LEGACY_CODEC_BLOCKS[side][int(part)]}{unit}{tensor}"


class AudioCodec:
    """Turns mono waveforms into codes and back, always in float32.

    It is no `nn.Module`, so that `train()`, `half()` and distributed wrappers cannot reach it. `tensors` are kept under
    the names they came with, which are the ones that parler-tts expects to find again.
    """

    def __init__(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.config = config
        self.tensors = tensors
        self.is_legacy = "latent_dim" in config
        self.sampling_rate: int = config.get("sampling_rate", 44_100)
        self.codebook_size: int = config.get("codebook_size", 1024)
        self.num_codebooks: int = config.get("num_codebooks" if self.is_legacy else "n_codebooks", 9)
        self.strides: list[int] = config.get("downsampling_ratios", [2, 4, 8, 8])
        self.hop_length = int(torch.tensor(self.strides).prod())

    @cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(f"{self.sampling_rate} {self.strides}".encode())
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].float().contiguous().numpy().data)
        return digest.hexdigest()

    @cached_property
    def network(self) -> DacModel:
        tensors = fold_weight_norm(self.tensors)
        if self.is_legacy:
            tensors = {dac_model_name(name): tensor for name, tensor in tensors.items()}

        def rows(name: str, usual: int) -> int:  # the legacy config has no widths
            return len(tensors[name]) if name in tensors else usual

        config = DacConfig(
            encoder_hidden_size=rows("encoder.conv1.bias", 64),
            decoder_hidden_size=rows("decoder.conv1.bias", 1536),
            codebook_dim=rows("quantizer.quantizers.0.in_proj.bias", 8),
            downsampling_ratios=self.strides,
            n_codebooks=self.num_codebooks,
            codebook_size=self.codebook_size,
            sampling_rate=self.sampling_rate,
        )
        config.hidden_size = rows("encoder.conv2.bias", 1024)
        with torch.device("meta"):
            network = DacModel(config)
        require_matching_tensors(network.state_dict(), tensors, "The audio codec")
        network.load_state_dict(tensors, assign=True)
        return network.eval().requires_grad_(False)

    def release(self) -> None:
        """Give back the network's memory until it is needed again."""
        vars(self).pop("network", None)

    def frames_in(self, samples: int) -> int:
        return -(-samples // self.hop_length)

    @torch.no_grad()
    def encode(self, waveforms: Sequence[Tensor]) -> list[Tensor]:
        """Return (codebook, frames) codes for each waveform. They do not depend on the others in the batch."""
        device = waveforms[0].device
        frames = [self.frames_in(len(waveform)) for waveform in waveforms]
        batch = torch.stack([F.pad(wave.float(), (0, max(frames) * self.hop_length - len(wave))) for wave in waveforms])
        with torch.autocast(device.type, enabled=False), self.hiding_padding(frames):
            # NaN has a nearest code like any other value, so the codes themselves would not show it.
            codes = self.checked(lambda: self.network.to(device).encode(batch[:, None])).audio_codes
        return [clip[:, :length] for clip, length in zip(codes, frames, strict=True)]

    def checked(self, forward: Callable[[], Any]) -> Any:
        output = forward()
        if not all(tensor.isfinite().all() for name, tensor in output.items() if name != "loss"):
            origin = find_first_nonfinite({"audio_encoder": self.network}, forward) or "its quantizer"
            raise NumericalError(f"The codec gives NaN or infinite values, first in {origin}. Check the base model.")
        return output

    @contextmanager
    def hiding_padding(self, frames: list[int]) -> Iterator[None]:
        """Biases turn a batch's zero padding into a signal, which would leak into the end of each shorter clip."""

        def silence(_convolution: nn.Module, inputs: tuple[Tensor]) -> None:
            for row, length in zip(inputs[0], frames, strict=True):
                row[:, length * row.shape[1] // max(frames) :] = 0

        with ExitStack() as hooks:
            for module in self.network.encoder.modules():
                if isinstance(module, nn.Conv1d):
                    hooks.enter_context(module.register_forward_pre_hook(silence))
            yield

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Tensor:
        """Return the waveform of (codebook, frames) codes, leaving out frames that hold a special token."""
        codes = codes[:, (codes < self.codebook_size).all(dim=0)]
        if not codes.numel():
            return torch.zeros(1, device=codes.device)
        with torch.autocast(codes.device.type, enabled=False):
            return self.checked(lambda: self.network.to(codes.device).decode(audio_codes=codes[None])).audio_values[0]
