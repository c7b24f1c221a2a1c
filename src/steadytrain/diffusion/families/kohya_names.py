"""The names by which kohya's scripts, ComfyUI and A1111 know the layers of an adapter."""

from typing import NamedTuple


class KohyaNames(NamedTuple):
    """How ComfyUI and A1111 know a family's adapter."""

    prefixes: dict[str, str]  # by role
    header: dict[str, str]  # A1111 hides adapters of another family than the loaded model
    caveat: str | None = None
    keeps_names: bool = False  # diffusers' own, with the scale multiplied in, as ComfyUI reads no alpha from a header
