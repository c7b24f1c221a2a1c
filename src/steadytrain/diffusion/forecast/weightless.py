"""Let a pipeline's models load from their configs alone. No weight file is looked for, downloaded or read."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
import transformers

from steadytrain.core.errors import InputError
from steadytrain.core.randomness import preserved_randomness
from steadytrain.diffusion.encoders.blockwise import EncoderByBlocks
from steadytrain.diffusion.forecast.fake_gpu import forget_values
from steadytrain.diffusion.pretrained.converting import default_dtype
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline


@contextlib.contextmanager
def weightless_models() -> Iterator[None]:
    with (
        patch.object(PretrainedPipeline, "weight_files", lambda *_: []),
        patch.object(PretrainedPipeline, "fetch_all", lambda *_: None),
        patch.object(PretrainedPipeline, "load", _build_from_config),
        patch.object(EncoderByBlocks, "fits_its_files", lambda *_: True),
        patch.object(EncoderByBlocks, "_weight", _blank_weight),
    ):
        yield


@preserved_randomness()
def _build_from_config(pipeline: PretrainedPipeline, role: str, dtype: torch.dtype, *_: Any, **__: Any) -> Any:
    if role != pipeline.denoiser and pipeline.quantizer(role):
        raise InputError(f"the {role} is already quantized")
    with default_dtype(dtype):
        model = pipeline.build(role)
    is_transformers = isinstance(model, transformers.PreTrainedModel)
    sensitive = set(model._keep_in_fp32_modules or ()) if dtype == torch.float16 or not is_transformers else set()
    for name, tensor in model.state_dict(keep_vars=True).items():  # stored buffers too, such as a table of positions
        wanted = torch.float32 if sensitive & set(name.split(".")) else dtype
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(wanted)
            forget_values(tensor)
    model._loaded_frozen = True
    return model.requires_grad_(False).eval()


def _blank_weight(encoder: Any, name: str) -> torch.Tensor:
    return torch.empty(encoder._model.get_parameter(name).shape, dtype=encoder._dtype)
