"""What any training script needs. `api.images` and `api.speech` have the rest; docs/api.md describes them all."""

from steadytrain.core.checkpoints.accelerate_hooks import checkpoint_by_role
from steadytrain.core.console import say, warn
from steadytrain.core.data.sampler import DatasetSamples, Samples
from steadytrain.core.data.streams import Stream
from steadytrain.core.engine.optimizer import create_optimizer
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.adapters import Adapters
from steadytrain.core.models.nonfinite import find_first_nonfinite
from steadytrain.core.models.precision import keep_trainable_in_float32
from steadytrain.core.models.weights import Weights, load_extra_weights
from steadytrain.core.options.fields import Ignored, option
from steadytrain.core.options.parser import parse_options
from steadytrain.core.options.script import run_script
from steadytrain.core.options.shared import AdapterOptions, RunOptions
from steadytrain.core.randomness import Draw

__all__ = [
    "AdapterOptions",
    "Adapters",
    "DatasetSamples",
    "Draw",
    "Ignored",
    "InputError",
    "Run",
    "RunOptions",
    "Runtime",
    "Samples",
    "Stream",
    "Weights",
    "checkpoint_by_role",
    "create_optimizer",
    "find_first_nonfinite",
    "keep_trainable_in_float32",
    "load_extra_weights",
    "option",
    "parse_options",
    "run_script",
    "say",
    "warn",
]
