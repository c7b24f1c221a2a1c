"""Models that FSDP2 has split over the ranks.

FSDP puts new parameters into a model. The old ones live on as plain tensors that share the memory of this rank's rows,
so whatever held them before, like the optimizer or an EMA, goes on working, each rank on its own part.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import Module, Parameter

from steadytrain.core.console import first_few, say
from steadytrain.core.engine.fsdp_config import FsdpConfig
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.errors import CallOrderError
from steadytrain.core.models.weights import swapped_values

TENSORS_IN_A_MESSAGE = 64  # one message each would be slow, and one for all would double the host's memory


class ParameterSeat(NamedTuple):
    """Where a model has one of its parameters."""

    module: Module
    name: str
    original: Parameter

    @property
    def present(self) -> Any:
        return self.module._parameters[self.name]


class ShardedModels:
    """Splits models that lie on the host, bringing one block at a time to the device. All ranks must create it."""

    def __init__(
        self,
        models: Sequence[Module],
        config: FsdpConfig,
        ranks: Ranks,
        device: torch.device,
        whole: Collection[Parameter] = (),
    ) -> None:
        """The parameters in `whole` stay whole on every rank."""
        config.require_fit(models)
        self.ranks, self._config, self._models = ranks, config, models
        self.shards: dict[Parameter, Any] = {}  # FSDP's parameter for each original one
        self._seats: list[ParameterSeat] = []
        self._units: list[Any] = []  # the blocks and the models
        self._classes: list[type] = []
        self._closing_hooks: list[int] = []
        self._is_in_step = self._is_apart = False
        self._entered: list[int] = []
        self._gathered: set[int] = set()
        self._failure: Exception | None = None

        names = first_few([type(model).__name__ for model in models])
        mesh = init_device_mesh(device.type, (ranks.count,))
        for place, model in enumerate(models):
            kept = {item for item in model.parameters() if item in whole or not item.dim()}
            kept |= {item for module in config.ignored(model) for item in module.parameters()}
            for item in kept:
                item.data = item.data.to(device)
            for unit in (*config.blocks(model), model):
                self._split(unit, mesh, kept)
            check = torch.compiler.disable(functools.partial(self._check_call, place))
            model.register_forward_pre_hook(check, prepend=True)  # before FSDP starts to gather
        count = sum(shard.numel() for shard in self.shards.values())
        say(f"FSDP2 has sharded {count:,} parameters of the {names} over {ranks.count} devices.")

    def own_rows(self, tensors: Iterable[tuple[Parameter, Tensor]]) -> list[Tensor]:
        """Cut this rank's part out of whole tensors, each as out of its parameter."""

        def cut(whole: Tensor) -> Tensor:
            size = math.ceil(len(whole) / self.ranks.count)
            return whole[self.ranks.index * size :][:size].clone()

        return [cut(whole) if item in self.shards else whole for item, whole in tensors]

    def all_rows(self, tensors: Iterable[tuple[Parameter, Tensor]]) -> list[Tensor]:
        """Join the ranks' parts of tensors, each split like its parameter. Only the first rank gets them whole."""
        tensors = list(tensors)
        joined = [own for _, own in tensors]
        split = [(place, self.shards[item].shape) for place, (item, _) in enumerate(tensors) if item in self.shards]
        for first in range(0, len(split), TENSORS_IN_A_MESSAGE):
            message, padded = split[first : first + TENSORS_IN_A_MESSAGE], []
            for place, shape in message:
                rows = torch.zeros(math.ceil(shape[0] / self.ranks.count), *shape[1:], dtype=joined[place].dtype)
                rows[: len(joined[place])] = joined[place].detach()
                padded.append(rows.flatten().view(torch.uint8))
            by_rank = [part.split([len(rows) for rows in padded]) for part in self.ranks.collect(torch.cat(padded))]
            for (place, shape), *parts in zip(message, *by_rank, strict=True):
                if parts:
                    joined[place] = torch.cat(parts).view(joined[place].dtype).view(-1, *shape[1:])[: shape[0]]
        return joined

    @contextlib.contextmanager
    def joined(self, originals: Sequence[Parameter]) -> Iterator[None]:
        """Let the first rank's models hold these parameters whole, on the host, to be saved. All ranks must enter."""
        self.release()
        values = self.all_rows((original, original.data) for original in originals)
        wanted = set(originals)
        with swapped_values(originals, values), contextlib.ExitStack() as undo:
            for seat in (seat for seat in self._seats if seat.original in wanted):
                undo.callback(seat.module._parameters.__setitem__, seat.name, seat.present)
                seat.module._parameters[seat.name] = seat.original
            for unit, kind in zip(self._units, self._classes, strict=True):
                undo.callback(setattr, unit, "__class__", type(unit))
                unit.__class__ = kind  # a saved config names it
            yield

    def release(self) -> None:
        """Drop all gathered weights. Whoever changes the parts must call this, or those would go stale."""
        if self._is_apart:
            raise CallOrderError(
                "Under FSDP2, weights can be neither swapped nor saved inside `run.evaluating()`, as other ranks still "
                "read them. Open `weights.ema_weights()` first, and call `run.log` afterwards."
            )
        for unit in self._units:
            unit.reshard()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Open a forward pass in which all ranks call the same models in the same order."""
        self._is_in_step = True
        try:
            yield
        finally:
            self._is_in_step = False
        self._agree(0)

    @contextlib.contextmanager
    def apart(self, check_for_stop: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Let each rank call the models as often as it likes, or not at all, without gradients. All must enter.

        Before each block, the ranks tell each other which blocks they are in, and gather those together. One that has
        nothing left to do goes on giving its parts for as long as it waits for the others.
        """
        if self._is_apart:
            yield
            return
        self.release()
        with contextlib.ExitStack() as undo:
            undo.callback(self._end_apart)
            self._is_apart, self.ranks.while_waiting = True, self._serve
            for index, unit in enumerate(self._units):
                unit.set_reshard_after_forward(False, recurse=False)  # or a rank would drop a block that others hold
                enter = functools.partial(self._enter, index, check_for_stop)
                undo.enter_context(unit.register_forward_pre_hook(enter, prepend=True))
                undo.enter_context(unit.register_forward_hook(self._leave, always_call=True))
                # A failed sample must not leave FSDP in the middle of a pass.
                unit._forward_hooks_always_called[self._closing_hooks[index]] = True
                undo.callback(unit._forward_hooks_always_called.pop, self._closing_hooks[index])
            for model in self._models:
                undo.enter_context(model.register_forward_pre_hook(_refuse_gradients))
            with self.ranks.together():
                yield

    def _split(self, unit: Any, mesh: Any, kept: set[Parameter]) -> None:
        seats = [
            ParameterSeat(module, name, item)
            for module in unit.modules()
            for name, item in module._parameters.items()
            if item is not None and item not in kept and not hasattr(item, "_original")
        ]
        for seat in seats:
            seat.original.data = seat.original.data.contiguous()
        self._units.append(unit)
        self._classes.append(type(unit))
        self._seats += seats
        unit.register_forward_hook(torch.compiler.disable(_copy_views))
        fully_shard(unit, mesh=mesh, reshard_after_forward=self._config.reshard_after_forward, ignored_params=kept)
        self._closing_hooks.append(next(reversed(unit._forward_hooks)))

        unit.unshard()  # the parameters that it makes here are those of all later passes
        for seat in seats:
            seat.present._original = seat.original
        unit.reshard()
        for seat in seats:
            seat.present._original, self.shards[seat.original] = seat.original, seat.present
            seat.original.data = seat.present.detach().to_local()

    def _check_call(self, place: int, *_: object) -> None:
        if self._is_apart:
            return
        if not self._is_in_step:
            raise CallOrderError(
                "Under FSDP2, a sharded model needs all ranks. Call it in the loss function, or inside "
                "`with run.evaluating():`, which all ranks must enter."
            )
        self._agree(1 + 2 * place + torch.is_grad_enabled())

    def _agree(self, call: int) -> None:
        """Left to FSDP, a disagreement would hang, or mix the weights of one block into another."""
        if len(self.ranks.union([call], 2 * len(self._models) + 1)) > 1:
            raise CallOrderError(
                "Under FSDP2, the loss function must call the sharded models equally often on all ranks. "
                "Decide on a further call by `run.step`, and not by the batch or by chance."
            )

    def _enter(self, index: int, check_for_stop: Callable[[], None], *_: object) -> None:
        if not self._entered:
            check_for_stop()  # at any other moment, a signal could fall between two ranks' halves of an exchange
        self._entered.append(index)
        self._gather_blocks(self._entered)

    def _leave(self, *_: object) -> None:
        self._entered.pop()

    def _serve(self) -> None:
        while self._gather_blocks([]):
            pass

    def _gather_blocks(self, own: list[int]) -> bool:
        """Take one turn with the other ranks, and tell whether any of them is still at work."""
        if self._failure:  # the ranks are out of turn, so this ends the run even if the script caught it
            raise self._failure
        needed = self.ranks.union(own, len(self._units))
        try:
            for index in self._gathered - needed:
                self._units[index].reshard()
            for index in sorted(needed - self._gathered):
                self._units[index].unshard()
        except Exception as error:
            self._failure = error
            raise
        self._gathered = needed
        return bool(needed)

    def _end_apart(self) -> None:
        self._is_apart, self.ranks.while_waiting = False, None
        self._entered, self._gathered = [], set()
        for unit in self._units:
            unit.set_reshard_after_forward(self._config.reshard_after_forward, recurse=False)
        self.release()


def _refuse_gradients(*_: object) -> None:
    if torch.is_grad_enabled():
        raise CallOrderError("Under FSDP2, a sharded model gives no gradients inside `run.evaluating()`.")


def _copy_views(module: Module, inputs: Any, output: Any) -> Any:
    """FSDP gathers for the backward pass in a hook on the output, which a view loses if it is changed in place."""
    if not torch.is_grad_enabled():
        return None
    return recursively_apply(lambda item: item.clone() if item._base is not None else item, output)
