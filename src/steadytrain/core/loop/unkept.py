"""Stop a script whose loss calls a module that changes, but that no checkpoint holds: a resumed run would differ."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import CallOrderError
from steadytrain.core.models.checksums import bit_sums, read_sums

Form = tuple[str, torch.dtype, torch.Size]  # a tensor that is cast or repacked cannot be compared


class UnkeptWatch:
    def __init__(self, state: TrainingState, runtime: Runtime) -> None:
        self._state, self._runtime = state, runtime
        self._trained = set(state.parameters.values())
        self._seen: weakref.WeakSet[Module] = weakref.WeakSet()
        self._first: weakref.WeakKeyDictionary[Module, dict[Form, torch.Tensor]] = weakref.WeakKeyDictionary()
        self._hook: Any = None
        for part in state.models.modules():
            if part._compiled_call_impl:  # a global hook would have it compiled again
                part._compiled_call_impl = self.noting_calls(False)(part._compiled_call_impl)

    @contextlib.contextmanager
    def noting_calls(self, is_on: bool) -> Iterator[None]:
        before = self._hook is not None
        self._switch(is_on)
        try:
            yield
        finally:
            self._switch(before)

    def check(self) -> None:
        for module, first in list(self._first.items()):
            moves = {form: value - first.get(form, value) for form, value in self._checksums(module).items()}
            changed = [form[0] for form, move in zip(moves, read_sums([*moves.values()]), strict=True) if move]
            if name := self._first_unsaved(module, changed):
                raise CallOrderError(self._remedy(module, name))

    def _switch(self, is_on: bool) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = register_module_forward_pre_hook(self._on_call) if is_on else None

    def _on_call(self, module: Module, _: object) -> None:
        if torch.compiler.is_compiling() or module in self._seen:
            return
        self._seen.update(parts := list(module.modules()))
        is_sharded = any(hasattr(part, "unshard") for part in parts)
        if not is_sharded and module not in self._runtime.loaded.values():
            self._first[module] = self._checksums(module)

    def _checksums(self, module: Module) -> dict[Form, torch.Tensor]:
        """Subclasses of tensors are quantized, lazy or sharded."""
        parameters = (item for item in module.named_parameters() if type(item[1]) is torch.nn.Parameter)
        tensors = {
            (name, item.dtype, item.shape): item
            for name, item in (*parameters, *module.named_buffers())
            if item not in self._trained and not (item.is_meta or item.is_sparse or item.is_quantized)
        }
        return dict(zip(tensors, bit_sums(tensors.values()), strict=True))

    def _first_unsaved(self, module: Module, names: list[str]) -> str | None:
        """A buffer that is no part of the `state_dict` is a cache."""
        if not names:
            return None
        state, tensors = self._state, module.state_dict()
        saved = (*state.weights.saved_parameters(), *state.weights.extra_tensors().values(), *state.models.buffers())
        places = {item.untyped_storage().data_ptr() for item in (*saved, *state.kept.tensors())}
        unsaved = (name for name in names if name in tensors)
        return next((name for name in unsaved if tensors[name].untyped_storage().data_ptr() not in places), None)

    def _remedy(self, module: Module, name: str) -> str:
        role = next((role for role, model in self._state.weights.models.items() if model is module), None)
        owner, _, last = name.rpartition(".")
        whose = f"the {role}" if role else f"a {type(module).__name__}"
        thing = f"{role}.get_submodule({owner!r})" if role else "module"
        statistics = " If it should stay as it is, call its `eval()`." if last.startswith("running_") else ""
        return (
            f"The loss calls {whose} whose {name} changes between steps, but no checkpoint holds that, so a resumed "
            f'run would end elsewhere. Before the loop, add `run.keep("a_name", {thing})`.{statistics}'
        )
