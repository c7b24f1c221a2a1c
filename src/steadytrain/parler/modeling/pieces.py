"""Cutting a long text into pieces that a model can speak in one go."""

import re

from sentencex import segment

# About 17 seconds, where the published models manage 30. Bytes suit scripts that say more with each character, too.
LONGEST_PIECE_BYTES = 250
FINER_BREAKS = (r"(?<=[,;:]\s)|(?<=[\u3001\uff0c\uff1b\u2014])", r"(?<=\s)", "")


def split_for_speech(text: str) -> list[str]:
    """Keep sentences together as far as they fit. One that is too long alone breaks at commas, or else at spaces."""
    if len(text.encode(errors="replace")) <= LONGEST_PIECE_BYTES:
        return [text]
    paragraphs = (" ".join(paragraph.split()) + " " for paragraph in re.split(r"\n\s*\n", text))
    pieces = (piece for paragraph in paragraphs for piece in _packed_pieces(segment("en", paragraph), FINER_BREAKS))
    return [piece.strip() for piece in pieces if piece.strip()]


def _packed_pieces(parts: list[str], finer: tuple[str, ...]) -> list[str]:
    pieces = [""]
    for part in parts:
        if len((pieces[-1] + part).encode()) <= LONGEST_PIECE_BYTES:
            pieces[-1] += part
        elif len(part.encode()) <= LONGEST_PIECE_BYTES:
            pieces.append(part)
        else:
            pieces += _packed_pieces(re.split(finer[0], part), finer[1:])
    return pieces
