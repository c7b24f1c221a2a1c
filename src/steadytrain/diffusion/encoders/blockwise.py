"""Run T5 with one block in memory at a time. Whole, SD3's T5 is twice the size of the model that is trained."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import T5Config, T5EncoderModel

from steadytrain.core.models.cpu_kernels import use_cpu_kernels
from steadytrain.core.models.precision import autocast_to
from steadytrain.core.stages import stage

# Each round reads all the weights once, so it takes as many texts as have states of this size.
STATE_BYTES_A_ROUND = 2**29


class T5ByBlocks:
    """Gives the very numbers that the whole model gives for a text on its own."""

    def __init__(
        self,
        config: dict[str, Any],
        files: Sequence[Path],
        dtype: torch.dtype,
        device: torch.device,
        cpu_kernels: bool = True,
    ) -> None:
        with torch.device("meta"):
            self._model = T5EncoderModel(T5Config.from_dict(config)).eval()
        self._files, self._dtype, self._device, self._cpu_kernels = files, dtype, device, cpu_kernels

    def fits_its_files(self) -> bool:
        """Pickled, torn or mismatched files are left to the ordinary loader, which reads them or says why not."""
        shapes: dict[str, list[int]] = {}
        with contextlib.suppress(OSError, SafetensorError):
            for path in self._files:
                with safe_open(path, "pt") as file:
                    shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        return all(shapes.get(name) == list(weight.shape) for name, weight in self._model.named_parameters())

    def texts_a_round(self, length: int) -> int:
        return max(1, STATE_BYTES_A_ROUND // (length * self._model.config.d_model * torch.float32.itemsize))

    @stage("text encoding")
    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> list[Tensor]:
        """Return the final states of each row of tokens."""
        with autocast_to(torch.float32, self._device):
            with self._loaded("shared") as embed:
                states = [embed(row) for row in tokens.split(1)]
            bias = None  # the first block computes it for all
            places = torch.arange(tokens.shape[1], device=self._device)  # transformers 4 needs them
            for number in range(self._model.config.num_layers):
                with self._loaded(f"encoder.block.{number}") as block:
                    for row, hidden in enumerate(states):
                        states[row], bias = block(hidden, position_bias=bias, cache_position=places)[:2]
            with self._loaded("encoder.final_layer_norm") as normalize:
                return [normalize(states.pop(0)) for _ in tokens]

    @contextlib.contextmanager
    def _loaded(self, part: str) -> Iterator[Any]:
        module, tensors = self._model.get_submodule(part), {}
        for path in self._files:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    if name.startswith(f"{part}."):
                        # As in transformers, the projections that would overflow fp16 stay in float32.
                        dtype = torch.float32 if self._dtype == torch.float16 and ".wo." in name else self._dtype
                        tensors[name.removeprefix(f"{part}.")] = file.get_tensor(name).to(self._device, dtype)
        module.load_state_dict(tensors, strict=False, assign=True)
        if self._cpu_kernels:
            use_cpu_kernels(module)
        yield module
        module.to("meta")
