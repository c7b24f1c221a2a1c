"""Split models over the ranks with FSDP2, and keep the ranks' calls of them in step."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import Module, Parameter

from steadytrain.core.console import first_few, say
from steadytrain.core.engine.fsdp_config import FsdpConfig
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.errors import CallOrderError, RunError

# What a rank may be about to do, besides calling a block.
DONE, FAILED = 0, 1


class OtherRankFailed(BaseException):
    """That rank has the cause, so no `except Exception` may report this in its place."""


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
        self._config, self._ranks = config.fitted_to(models), ranks
        # FSDP's sharded parameter, for the one that it replaced and for the gathered one that a forward pass uses.
        self.shards: dict[Parameter, Any] = {}
        self._units: list[Any] = []  # the blocks and the models
        self._unfinished: set[Any] = set()  # the models whose call has begun and not returned
        self._check_for_stop: Callable[[], None] | None = None  # it is set while the models may be called

        count, shape = 0, config.mesh_shape(ranks)
        mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        for model in models:
            kept = {item for item in model.parameters() if item in whole or not item.dim()}
            kept |= {item for module in config.ignored(model) for item in module.parameters()}
            count += sum(item.numel() for item in model.parameters() if item not in kept)
            for item in model.parameters():
                item.data = item.data.to(device) if item in kept else item.data.contiguous()
            for unit in (*self._config.blocks(model), model):
                self._split(unit, mesh, kept)
                check = functools.partial(self._before_call, len(self._units), unit is model)
                unit.register_forward_pre_hook(torch.compiler.disable(check), prepend=True)  # before FSDP gathers
            model.register_forward_hook(torch.compiler.disable(lambda done, *_: self._unfinished.discard(done)))
        names = first_few([type(model).__name__ for model in models])
        machines = f" on each of {shape['replicate']} machines" if shape["shard"] < ranks.count else ""
        say(f"FSDP2 has sharded {count:,} parameters of the {names} over {shape['shard']} devices{machines}.")

    def reshard(self) -> None:
        """Drop all gathered weights. Whoever changes the shards must call this, or those would go stale."""
        for unit in self._units:
            unit.reshard()

    @contextlib.contextmanager
    def in_lockstep(self, check_for_stop: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Let the models be called, alike on all ranks. Open it inside `Ranks.together`, which spreads a failure.

        Before each block the ranks compare what they are about to do. Left to FSDP, a difference would hang, or mix
        the weights of one block into another.
        """
        outer, self._check_for_stop, ending = self._check_for_stop, check_for_stop, FAILED
        try:
            with contextlib.suppress(OtherRankFailed):
                yield
            ending = DONE
        finally:
            if self._check_for_stop is not None:  # or the ranks have already found that they differ
                self._intentions(ending)
            self._check_for_stop = outer
            self._reset_unfinished()

    def _split(self, unit: Any, mesh: Any, kept: set[Parameter]) -> None:
        originals, class_name = list(unit.parameters()), type(unit).__name__
        unit.register_forward_hook(torch.compiler.disable(_copy_views))
        fully_shard(unit, mesh=mesh, reshard_after_forward=self._config.reshard_after_forward, ignored_params=kept)
        type(unit).__name__ = class_name  # FSDP has made a subclass, whose name a saved config would hold
        self._units.append(unit)

        unit.unshard()  # the parameters that it makes here are those of all later passes
        gathered = list(unit.parameters())
        unit.reshard()
        for original, in_a_pass, shard in zip(originals, gathered, unit.parameters(), strict=True):
            if shard is not original:
                self.shards[original] = self.shards[in_a_pass] = shard
                original.data = original.new_empty(0)  # FSDP has moved it to the device, whole

    def _before_call(self, number: int, is_model: bool, unit: Module, _: object) -> None:
        if self._check_for_stop is None:
            if is_model:  # a block is called again in the backward pass, to recompute its activations
                raise CallOrderError(
                    "Under FSDP2, a sharded model needs all ranks. Call it in the loss function, or inside "
                    "`with run.evaluating():`, which all ranks must enter."
                )
            return
        if is_model:
            self._check_for_stop()  # at any other moment, a signal could fall between two ranks' halves of an exchange
        if len(intentions := self._intentions(2 * number + torch.is_grad_enabled())) > 1:
            self._check_for_stop = None
            if FAILED in intentions:
                raise OtherRankFailed
            raise CallOrderError(
                "Under FSDP2, the sharded models must be called equally often on all ranks, in the loss function and "
                "in `run.evaluating()`. Decide on a call by `run.step`, and not by the rank, the batch or chance."
            )
        if is_model:
            self._unfinished.add(unit)

    def _intentions(self, own: int) -> set[int]:
        return self._ranks.union([own], 2 * len(self._units) + 2)

    def _reset_unfinished(self) -> None:
        """A failed sample leaves FSDP in the middle of a pass."""
        while self._unfinished:
            if not hasattr(model := self._unfinished.pop(), "reset_iter_state"):
                raise RunError(f"With torch {torch.__version__}, FSDP2 cannot go on after a call of a model failed.")
            model.reset_iter_state()


def _copy_views(module: Module, inputs: Any, output: Any) -> Any:
    """FSDP gathers for the backward pass in a hook on the output, which a view loses if it is changed in place."""
    if not torch.is_grad_enabled():
        return None
    return recursively_apply(lambda item: item.clone() if item._base is not None else item, output)
