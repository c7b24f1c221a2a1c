"""The part of a cache key that says how an encoder computes."""

from collections.abc import Iterable, Sequence

from steadytrain.core.data.cache import cache_key
from steadytrain.core.data.source_key import source_key
from steadytrain.core.engine.runtime import Runtime
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline

# The options that our code reads on its way from a text or an image file to an encoder's output.
TEXT_OPTIONS = ("clip_skip", "max_token_length", "max_sequence_length", "text_encoder_out_layers")
IMAGE_OPTIONS = ("image_interpolation_mode", "background_color", "masked_loss", "data_rules")


def encoder_key(runtime: Runtime, pipeline: PretrainedPipeline, roles: Sequence[str], options: Iterable[str]) -> str:
    """`roles` are those of the model and its tokenizer. Call this once for each encoder."""
    runtime.encoders_keyed[roles[0]] += 1  # a script may read one model in two ways
    return cache_key(
        source_key(pipeline.options),
        [getattr(pipeline.options, name, None) for name in options],
        (roles, runtime.encoders_keyed[roles[0]], pipeline.identity(*roles)),
        (runtime.dtype, runtime.device.type, runtime.deterministic, runtime.cpu_kernels),
    )
