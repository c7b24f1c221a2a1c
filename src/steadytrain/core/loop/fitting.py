"""`--gradient_checkpointing_fraction auto`: recompute the fewest blocks with which a pass fits the card.

Which blocks are recomputed changes no result, so each pass and each rank chooses for itself, and nothing is stored.
"""

import functools
import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.console import say
from steadytrain.core.engine.ddp import Losses
from steadytrain.core.engine.exchange import average_gradients
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.gpu import GAPS_SHARE
from steadytrain.core.loop.step import Step
from steadytrain.core.loop.undo import BeforePass, PassUndo
from steadytrain.core.models.recompute import Block
from steadytrain.core.stages import is_out_of_memory

STEP_BACK = 0.95  # of the memory that a pass had reached when it ran out, or was expected to


class CardMemory:
    """The bytes of tensors on a CUDA device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocated(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]["current"]

    def take_peak(self) -> int:
        """Return the most since the last call."""
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak

    def room(self) -> float:
        """Other programs may hold some of the card."""
        free, _ = torch.cuda.mem_get_info(self._device)
        return (free + torch.cuda.memory_reserved(self._device)) / (1 + GAPS_SHARE)


def card_memory(device: torch.device) -> CardMemory | None:
    return CardMemory(device) if device.type == "cuda" else None


@dataclass
class BlockCall:
    size: int  # of its inputs
    is_kept: bool
    bytes: int = 0  # of its activations


class MeasuredBlock(Block):
    """Learns what its activations take while it recomputes them. It keeps none for a larger input than it has seen."""

    def __init__(self, memory: CardMemory) -> None:
        super().__init__()
        self._memory = memory
        self._largest = self._bytes_a_call = self._most_calls = 0
        self.calls: list[BlockCall] = []  # of the pass under way

    @property
    def need(self) -> int:
        return self._bytes_a_call * self._most_calls

    def run(self, checkpoint: Callable[..., Any], call: Callable[..., Any], *args: Any) -> Any:
        if torch.compiler.is_compiling():  # nothing can be measured inside a graph
            return checkpoint(call, *args)
        size = sum(item.numel() for item in args if isinstance(item, torch.Tensor))
        self.calls.append(record := BlockCall(size, self.is_kept and size <= self._largest))

        def measured(*inputs: Any) -> Any:
            before = self._memory.allocated()
            try:
                return call(*inputs)
            finally:  # recomputing ends with an exception, as soon as it has all that it needs
                record.bytes = max(record.bytes, self._memory.allocated() - before)

        if not record.is_kept:
            return checkpoint(measured, *args)
        outputs = measured(*args)  # which the next block holds on to in either case
        record.bytes = max(0, record.bytes - sum(getattr(item, "nbytes", 0) for item in tree_leaves(outputs)))
        return outputs

    def learn(self) -> None:
        """What a kept call took is exact. A recomputed one is measured with some of its temporaries."""
        self._most_calls = max(self._most_calls, len(self.calls))
        for call in self.calls:
            if call.size >= self._largest:
                self._largest = call.size
                self._bytes_a_call = call.bytes if call.is_kept else max(self._bytes_a_call, call.bytes)


class FittedPasses:
    """Keeps as many of the last blocks as fit. A pass that still runs out is undone, and made again with none kept."""

    def __init__(self, state: TrainingState, ranks: Ranks, modules: Sequence[Module], memory: CardMemory) -> None:
        self._engine, self._ranks, self._memory, self._undo = state.engine, ranks, memory, PassUndo(state)
        self._blocks = [MeasuredBlock(memory) for _ in modules]
        for module, block in zip(modules, self._blocks, strict=True):
            vars(module)["recomputing"] = block
        self._least_need: int | None = None  # the most that a pass has taken, apart from kept activations
        self._ceiling, self._peak = math.inf, 0

    def make(
        self, step: Step[Any], compute: Callable[[Any], Losses], batch: Any, share: float, is_last: bool
    ) -> Losses:
        losses, (kept, need) = None, self._most_that_fit()
        if kept and (saved := self._undo.save(batch)):
            try:
                losses = self._measured(step, functools.partial(compute, batch), share, kept)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            if losses is None:
                batch = self._step_back(step, saved, need)
            else:
                self._undo.commit(saved)
            del saved
        if losses is None:
            losses = self._measured(step, functools.partial(compute, batch), share, kept=0)
        if is_last and self._ranks.count > 1:  # not within the pass, which one rank may make twice
            average_gradients(self._engine.parameters, self._ranks)
        return losses

    def _step_back(self, step: Step[Any], saved: BeforePass, need: float) -> Any:
        """Return the batch as it was."""
        self._ceiling = STEP_BACK * min(need, self._take_peak())
        gc.collect()  # the failed pass's frames hold its activations
        self._undo.restore(saved)
        torch.cuda.empty_cache()
        say(f"Memory ran out in step {step.number}. That batch is repeated, and more blocks are recomputed from now.")
        return saved.batch

    def _most_that_fit(self) -> tuple[int, float]:
        """Return how many blocks to keep, and the peak to expect with them."""
        if self._least_need is None:
            return 0, 0
        room = min(self._memory.room(), self._ceiling)
        kept, need = 0, self._memory.allocated() + self._undo.size() + self._least_need
        for block in reversed(self._blocks):
            if need + block.need > room:
                break
            kept, need = kept + 1, need + block.need
        return kept, need

    def _measured(self, step: Step[Any], compute: Callable[[], Losses], share: float, kept: int) -> Losses:
        for place, block in enumerate(reversed(self._blocks)):
            block.is_kept, block.calls = place < kept, []
        self._take_peak()
        before = self._memory.allocated()
        losses = self._engine.backward(compute, share, False)
        peak, calls = self._take_peak(), [call for block in self._blocks for call in block.calls]
        if share:  # a batch that only keeps this rank in step has no backward pass
            held = sum(call.bytes for call in calls if call.is_kept)
            self._least_need = max(self._least_need or 0, peak - before - held)
            for block in self._blocks:
                block.learn()
        step.earlier_peak_gb = self._peak / 1e9
        step.figures["recomputed_fraction"] = sum(not call.is_kept for call in calls) / max(len(calls), 1)
        return losses

    def _take_peak(self) -> int:
        self._peak = max(self._peak, peak := self._memory.take_peak())
        return peak
