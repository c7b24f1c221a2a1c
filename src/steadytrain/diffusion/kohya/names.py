"""The names by which kohya's scripts, ComfyUI and A1111 know the layers of an adapter."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from steadytrain.core.lora.format import AdapterFile


class KohyaNames(NamedTuple):
    """How ComfyUI and A1111 know a family's adapter."""

    prefixes: dict[str, str]  # by role
    header: dict[str, str]  # A1111 hides adapters of another family than the loaded model
    caveat: str | None = None
    keeps_names: bool = False  # diffusers' own, with the scale multiplied in, as ComfyUI reads no alpha from a header
    renamed: Mapping[str, str] = {}  # by `<role>.<layer>`, the paths that are not diffusers'


class OriginalLayer(NamedTuple):
    """A layer of a model's original code, as diffusers' layers whose outputs it gives one after the other."""

    parts: Sequence[str]
    swaps_halves: bool = False


class KohyaLayout(NamedTuple):
    """What a family tells of other tools' adapters. With none of it, diffusers' names are read and none is exported."""

    names: Callable[[AdapterFile], KohyaNames] | None = None
    # Whether an adapter that does not record its family is this one's, given the options that it was trained with.
    recognises: Callable[[AdapterFile, Mapping[str, Any]], bool] = lambda adapter, trained_with: False
    # The layers of the model's original code by their names, given the denoiser's config and its layers in diffusers.
    original_layers: Callable[[Mapping[str, Any], Collection[str]], dict[str, OriginalLayer]] = lambda *_: {}
