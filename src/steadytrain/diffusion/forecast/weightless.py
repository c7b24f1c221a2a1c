"""Let a pipeline's models load from their configs alone. No weight file is looked for, downloaded or read."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from steadytrain.core.randomness import preserved_randomness
from steadytrain.diffusion.encoders.blockwise import EncoderByBlocks
from steadytrain.diffusion.forecast.fake_gpu import forget_values
from steadytrain.diffusion.pretrained.converting import _default_dtype
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline


@contextlib.contextmanager
def replaced(owner: type, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Send the calls of a method to `stand_in`, with the method itself as a first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: stand_in(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def weightless_models() -> Iterator[None]:
    with (
        replaced(PretrainedPipeline, "weight_files", lambda *_: []),
        replaced(PretrainedPipeline, "fetch_all", lambda *_: None),
        replaced(PretrainedPipeline, "load", _build_from_config),
        replaced(EncoderByBlocks, "fits_its_files", lambda *_: True),
        replaced(EncoderByBlocks, "_weight", _blank_weight),
    ):
        yield


@preserved_randomness()
def _build_from_config(
    _: Any, pipeline: PretrainedPipeline, role: str, dtype: torch.dtype, *__: Any, **___: Any
) -> Any:
    kind, config = pipeline._class_of(role), pipeline.config(role)
    with _default_dtype(dtype):
        is_transformers = issubclass(kind, transformers.PreTrainedModel)
        model = kind(kind.config_class.from_dict(config)) if is_transformers else kind.from_config(config)
    sensitive = set(model._keep_in_fp32_modules or ()) if dtype == torch.float16 or not is_transformers else set()
    for name, tensor in model.state_dict(keep_vars=True).items():  # stored buffers too, such as a table of positions
        wanted = torch.float32 if sensitive & set(name.split(".")) else dtype
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(wanted)
            forget_values(tensor)
    model._loaded_frozen = True
    return model.requires_grad_(False).eval()


def _blank_weight(_: Any, encoder: Any, name: str) -> torch.Tensor:
    return torch.empty(encoder._model.get_parameter(name).shape, dtype=encoder._dtype)
