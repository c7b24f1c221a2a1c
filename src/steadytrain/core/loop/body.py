"""Know at which moments the state in memory is that of a completed step: the end of a pass through the loop's body."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.models.checksums import checksums


class BodyWatch:
    """Most scripts change nothing but through `run.update()`, so their state is whole at any moment outside that call.

    One that keeps state, or is seen to change weights or buffers itself, is whole only until its body changes them.
    """

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._weights = [*state.parameters.values()]
        self._weights += [item for role in state.weights.added for item in state.weights.models[role].parameters()]
        self._buffers = [
            (module, name)
            for module in state.models.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self._place: Literal["outside", "before the update", "after the update"] = "outside"
        self._bodies_ended = 0
        self._has_seen_changes = self.is_watched = self.is_torn = False
        self._mark: tuple[bool, object] | None = None

    @property
    def changes_state(self) -> bool:
        return self._has_seen_changes or bool(self._state.kept.things)

    @property
    def is_under_way(self) -> bool:
        return self._place != "outside"

    @property
    def awaits_end(self) -> bool:
        """Tell whether a step has been applied, and its body has not ended."""
        return self._place == "after the update"

    @property
    def may_be_cut_short(self) -> bool:
        """Tell whether the state would still be whole if the script were stopped at any moment from now to the end."""
        if not self.is_under_way:
            return True
        return not self.changes_state if self._bodies_ended else not self.awaits_end  # till then nothing is lost

    @property
    def is_whole(self) -> bool:
        if self.is_torn or (self.awaits_end and not self.may_be_cut_short):
            return False
        return not self._has_changed()

    def begin(self) -> None:
        """Looking closely costs time, so only passes 1, 2, 4, 8 and so on are watched."""
        self.is_watched = (self._bodies_ended + 1).bit_count() == 1
        self._place = "before the update"
        self._remember(self.is_watched or self.changes_state)

    @contextlib.contextmanager
    def at_stake(self) -> Iterator[None]:
        """If the block fails, nothing more is saved."""
        self.is_torn = True
        yield
        self.is_torn = False

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self._look()
        with self.at_stake():
            yield
        self._place = "after the update"
        self._remember(self.is_watched and not self.changes_state)

    def end(self) -> None:
        self._look()
        self._place, self._mark = "outside", None
        self._bodies_ended += 1

    def leave_loop(self) -> None:
        """What the script changes from here on belongs in its result, but in no checkpoint."""
        self._remember(by_value=True)

    def _look(self) -> None:
        self._has_seen_changes = self.changes_state or self._has_changed()

    def _remember(self, by_value: bool) -> None:
        self._mark = by_value, self._fingerprint(by_value)

    def _has_changed(self) -> bool:
        return self._mark is not None and self._mark[1] != self._fingerprint(self._mark[0])

    def _fingerprint(self, by_value: bool) -> object:
        """torch counts changes in place at no cost, but misses those through `.data` and batch norm's."""
        counted = sum(item._version for item in self._weights)
        if not by_value:
            return counted
        buffers = (getattr(module, name) for module, name in self._buffers)
        return counted, checksums([*self._weights, *buffers]), self._state.kept.fingerprints()
