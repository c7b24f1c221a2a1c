"""A 0.1 script may have a flag of its own, such as `--clip_skip`, under a name that the library has since taken.

The script gave it a meaning and acts on it. So the script sees its value, and the library sees its own default.
"""

import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from steadytrain.core.cli.options import OptionRules
from steadytrain.core.cli.parser import ParsedOptions, ScriptOptions, parse_options, run_script

# By released class, the fields that it has gained.
LATER_FIELDS = {
    "RunOptions": "early_stopping_patience keep_best no_cpu_kernels text_encoding",
    "ImageOptions": "caption_prefix eval_split folder_repeats keep_tokens masked_loss max_timestep min_timestep "
    "no_memory_check shuffle_caption validation_at_start validation_guidance_scale validation_height "
    "validation_negative_prompt validation_width",
    "ImageAdapterOptions": "export_precision",
    "TextToImageOptions": "clip_skip max_token_length optimizer prodigy_beta3 prodigy_decouple "
    "prodigy_safeguard_warmup prodigy_use_bias_correction zero_terminal_snr",
    "ParlerOptions": "adapter_only_checkpoints dry_run eval_fraction greater_is_better keep_bad_clips "
    "load_best_model_at_end metric_for_best_model optim",
}


class ScriptsOwnField:
    def __init__(self, name: str, default: Any) -> None:
        self._name, self._default = name, default

    def __get__(self, options: object, owner: type) -> Any:
        reader = sys._getframe(1).f_globals.get("__name__", "")
        # That one module checks and records every field, whoever declared it.
        is_library = reader.startswith("steadytrain.") and reader != "steadytrain.core.cli.options"
        return self._default if is_library or options is None else vars(options)[self._name]

    def __set__(self, options: object, value: Any) -> None:
        vars(options)[self._name] = value


def leave_own_fields_to_script(options_class: Any) -> None:
    for released in filter(_is_ours, options_class.__mro__):
        for name in LATER_FIELDS.get(released.__name__, "").split():
            owner = next(base for base in options_class.__mro__ if name in inspect.get_annotations(base))
            if not _is_ours(owner):
                field = owner.__dataclass_fields__[name]
                field.metadata = field.metadata or types.MappingProxyType({"rules": OptionRules("")})
                setattr(options_class, name, ScriptsOwnField(name, released.__dataclass_fields__[name].default))


def parse_released_options(
    options_class: type[ParsedOptions], arguments: Sequence[str] | None = None, description: str | None = None
) -> ParsedOptions:
    leave_own_fields_to_script(options_class)
    return parse_options(options_class, arguments, description)


def run_released_script(
    main: Callable[[ScriptOptions], None], options_class: type[ScriptOptions], description: str | None = None
) -> None:
    leave_own_fields_to_script(options_class)
    run_script(main, options_class, description)


def _is_ours(options_class: Any) -> bool:
    return options_class.__module__.startswith("steadytrain.")
