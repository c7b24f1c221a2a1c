"""Run a text encoder with one block in memory at a time. Whole, it can be twice the size of the model that is trained.

The model's own forward pass does the work, so its masks and positions need no copy here. For each part with weights
(the embedding, a block, the last norm) that pass is started for each text: the parts before it hand out what they gave
earlier, it computes, and the pass is broken off.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor, nn

from steadytrain.core.models.cpu_kernels import use_cpu_kernels
from steadytrain.core.models.precision import autocast_to
from steadytrain.core.stages import stage
from steadytrain.diffusion.pretrained.converting import StoredTensors, loaded_dtype

# Each round reads all the weights once, so it takes as many texts as have states of this size.
STATE_BYTES_A_ROUND = 2**29
# Where the files of a language model have its layers, by the class and the release of transformers that saved it.
STORED_PREFIXES = ("", "model.", "model.language_model.", "language_model.")


class _PassBrokenOff(Exception):
    pass


class EncoderByBlocks:
    """Gives the very numbers that the whole model gives for a text on its own.

    `build` makes the model. `kept` numbers the hidden states that are read besides the output; all others are NaN.
    """

    def __init__(
        self,
        build: Callable[[], Any],
        files: Sequence[Path],
        dtype: torch.dtype,
        device: torch.device,
        cpu_kernels: bool = True,
        kept: Collection[int] = (),
    ) -> None:
        with init_empty_weights(include_buffers=False):
            self._model = build().eval()
        self._model.set_input_embeddings(self._model.get_input_embeddings())  # T5 has it twice, and stores it once
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self._files, self._dtype, self._device, self._cpu_kernels, self._kept = files, dtype, device, cpu_kernels, kept
        self._paths = {module: path for path, module in self._model.named_modules()}
        self._parts = list(dict.fromkeys(_parts_with_weights(self._model)))

    def fits_its_files(self) -> bool:
        """Pickled, torn or mismatched files are left to the ordinary loader, which reads them or says why not."""
        with contextlib.suppress(OSError, SafetensorError):
            return self._prefix is not None
        return False

    def texts_a_round(self, length: int) -> int:
        width = self._model.config.hidden_size * (1 + len(self._kept))
        return max(1, STATE_BYTES_A_ROUND // (length * width * torch.float32.itemsize))

    @stage("text encoding")
    @torch.no_grad()
    def encode(self, read: Callable[[Any, Tensor], Any], inputs: Sequence[Tensor]) -> list[Any]:
        """Return `read(model, tokens)` for the tokens of each text."""
        outputs: list[list[Any]] = [[] for _ in inputs]  # of each text, in the order of the calls
        results: dict[int, Any] = {}
        with autocast_to(torch.float32, self._device), contextlib.ExitStack() as in_memory:
            loaded = None

            def call(part: nn.Module, given: Iterator[Any], row: int, /, *args: Any, **kwargs: Any) -> Any:
                nonlocal loaded
                if (output := next(given, None)) is not None:
                    return output
                if part is not loaded:
                    in_memory.close()
                    loaded = in_memory.enter_context(self._loaded(part))
                self._remember(type(part).forward(part, *args, **kwargs), outputs[row], outputs[0])
                raise _PassBrokenOff

            while len(results) < len(inputs):
                for row in [row for row in range(len(inputs)) if row not in results]:
                    given = iter(outputs[row])
                    for part in self._parts:
                        vars(part)["forward"] = functools.partial(call, part, given, row)
                    with contextlib.suppress(_PassBrokenOff):
                        results[row] = read(self._model, inputs[row])
        for part in self._parts:
            vars(part).pop("forward", None)
        return [results[row] for row in range(len(inputs))]

    def _remember(self, output: Any, own: list[Any], first: list[Any]) -> None:
        """Add a part's output to a text's own, and let go of the states that it was made from."""
        if isinstance(output, tuple) and len(first) > len(own):
            # T5's blocks pass on a bias that is larger than the states, and the same for all texts.
            output = (output[0], *map(_shared_if_equal, output[1:], first[len(own)][1:]))
        if own and len(own) - 1 not in self._kept:
            own[-1] = _without_states(own[-1])
        own.append(output)

    @functools.cached_property
    def _stored(self) -> StoredTensors:
        return StoredTensors(self._files)

    @functools.cached_property
    def _prefix(self) -> str | None:
        shapes = {name: list(weight.shape) for name, weight in self._model.named_parameters()}
        for prefix in STORED_PREFIXES:
            if all(self._stored.shapes.get(prefix + name) == shape for name, shape in shapes.items()):
                return prefix
        return None

    def _weight(self, name: str) -> Tensor:
        return self._stored.mapped(f"{self._prefix}{name}")

    @contextlib.contextmanager
    def _loaded(self, part: nn.Module) -> Iterator[nn.Module]:
        tensors = {}
        for name, _ in part.named_parameters():
            path = f"{self._paths[part]}.{name}"
            # As in transformers, what would overflow fp16 stays in float32.
            dtype = loaded_dtype(self._model, path, self._dtype) if self._dtype == torch.float16 else self._dtype
            tensors[name] = self._weight(path).to(self._device, dtype)
        empty = dict(part.named_parameters())
        part.load_state_dict(tensors, strict=False, assign=True)
        if self._cpu_kernels:
            use_cpu_kernels(part)
        yield part
        part.load_state_dict(empty, strict=False, assign=True)


def _parts_with_weights(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from child
        elif list(child.parameters(recurse=False)):
            yield child
        else:
            yield from _parts_with_weights(child)


def _shared_if_equal(ours: Any, theirs: Any) -> Any:
    are_alike = ours is not theirs and isinstance(ours, Tensor) and ours.shape == theirs.shape
    return theirs if are_alike and (ours == theirs).all() else ours


def _without_states(output: Any) -> Any:
    """Keep the shape, from which the model may make its masks, in no memory."""
    if isinstance(output, tuple):
        return (_without_states(output[0]), *output[1:])
    return output.new_full((), torch.nan).expand_as(output)
