"""The part of a cache key that says how an encoder computes."""

from collections.abc import Collection

from steadytrain.core.data.cache import TensorCache, cache_key
from steadytrain.core.data.code_identity import code_identity
from steadytrain.core.engine.runtime import Runtime
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline

# What an encoder's code touches, and has no bearing on its result beyond what the model's files tell.
BESIDE_THE_ENCODING = (
    *("cache_dir", "hub_token", "pretrained_model_name_or_path", "revision", "variant", "options"),
    *(
        "_identity",
        "_is_random",
        "_is_trained",
        "_rows_without_vae",
        "_rows_an_epoch",
        "_cache",
        "space",
        "_tokenizer",
        "tokenizer",
        "_read",
    ),
    *("global_random_state", "say", "warn"),
)


def encoder_identity(encoder: object, pipeline: PretrainedPipeline, runtime: Runtime, calling: Collection[str]) -> str:
    """Key the encoder's code as it stands, edited or subclassed, with the options and attributes that it names."""
    stateless = (Runtime, PretrainedPipeline, TensorCache)
    code = code_identity(encoder, pipeline.options, calling=calling, ignoring=BESIDE_THE_ENCODING, stateless=stateless)
    return cache_key(code, runtime.dtype, runtime.device.type, runtime.deterministic, runtime.cpu_kernels)
