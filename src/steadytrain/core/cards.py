"""Model cards: putting one together, and telling ours from what a user has written."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash
from huggingface_hub import ModelCardData

from steadytrain.core.files import is_hub_name

_CHECKSUM_START = b"<!-- steadytrain renews this card for as long as it is unedited: "


def model_card(title: str, base_model: str, sections: Iterable[str], metadata: Mapping[str, Any]) -> str:
    """Assemble a card. Users' text belongs in `metadata`, or in a section through `verbatim`."""
    header = ModelCardData(base_model=base_model if is_on_hub(base_model) else None, **metadata).to_yaml()
    origin = f"Trained with steadytrain from:\n\n{verbatim(public_name(base_model))}"
    return "\n\n".join([f"---\n{header}\n---", f"# {title}", origin, *sections]) + "\n"


def verbatim(text: str, language: str = "text") -> str:
    """Fence text so that nothing in it is read as Markdown or HTML."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def is_on_hub(name: str) -> bool:
    return is_hub_name(name) and not os.path.exists(name)  # noqa: PTH110 - Path raises for a name that is too long


def public_name(name: str) -> str:
    """Leave a name on the Hub as it is. A path is private, so only its last part is shown."""
    return name if is_on_hub(name) else re.split(r"[/\\]", name.rstrip("/\\"))[-1]


def with_checksum(card: str) -> bytes:
    text = f"{card}\n".encode(errors="replace")
    return text + _checksum_line(text)


def is_users_text(readme: bytes) -> bool:
    """Tell whether a README holds anything but a card of ours as we wrote it."""
    text = readme.rpartition(_CHECKSUM_START)[0]
    return bool(readme.strip()) and readme != text + _checksum_line(text)


def _checksum_line(text: bytes) -> bytes:
    return _CHECKSUM_START + f"{xxhash.xxh3_64_hexdigest(text)} -->\n".encode()
