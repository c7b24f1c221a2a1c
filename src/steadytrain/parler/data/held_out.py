"""`--eval_fraction`: two parts of one prepared table."""

from typing import Any

import numpy
from torch import Tensor

from steadytrain.core.console import say
from steadytrain.core.data.held_out import choose_held_out
from steadytrain.parler.data.clips import count_of_clips
from steadytrain.parler.data.prepared import PreparedClips


class ChosenClips(PreparedClips):
    """Some rows of a table, which stays on disk."""

    def __init__(self, whole: PreparedClips, rows: numpy.ndarray) -> None:
        super().__init__(whole.paths)
        self.rows = rows

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rows": self.rows}

    def __len__(self) -> int:
        return len(self.rows)

    def text(self, column: str, row: int) -> str | None:
        return super().text(column, int(self.rows[row]))

    def tokens(self, column: str, row: int) -> list[int]:
        return super().tokens(column, int(self.rows[row]))

    def labels(self, row: int) -> Tensor:
        return super().labels(int(self.rows[row]))

    def token_counts(self, column: str) -> numpy.ndarray:
        return super().token_counts(column)[self.rows]

    def label_steps(self) -> numpy.ndarray:
        return super().label_steps()[self.rows]


def hold_out_clips(clips: PreparedClips, fraction: float, most: int | None) -> dict[str, PreparedClips]:
    """A clip is known by its words and its length. Its codes would not serve: they differ a little between devices."""
    identities = (
        (clips.text("prompt", row) or clips.tokens("prompt_input_ids", row), int(steps))
        for row, steps in enumerate(clips.label_steps())
    )
    held = choose_held_out(identities, fraction, "Add clips, or use --eval_dataset_name.")
    say(f"Holding out {count_of_clips(len(held))} for eval_loss.")
    rows = {"train": numpy.delete(numpy.arange(len(clips)), held), "eval": numpy.sort(held[:most])}
    return {split: ChosenClips(clips, part) for split, part in rows.items()}
