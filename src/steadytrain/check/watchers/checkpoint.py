"""Save through the script's own hooks, disturb the trained tensors, load, and compare."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from steadytrain.check.report import Finding, Place, Unchecked, counted, describe_error
from steadytrain.check.training import Training
from steadytrain.check.watchers.precision import HALF_COSTS, PrecisionWatcher
from steadytrain.check.watchers.watcher import Watcher
from steadytrain.isolation.patching import ImportHooks

NOTE_SUFFIXES = (".json", ".jsonl", ".txt", ".yaml", ".yml", ".md", ".png", ".jpg")
BY_ROLE = (
    "Save and load every trained model under a name of its own, whatever its class. In place of the hooks:\n"
    "from steadytrain.api import checkpoint_by_role\n"
    'checkpoint_by_role(accelerator, {"unet": unet, "text_encoder": text_encoder})'
)


class CheckpointWatcher(Watcher):
    kind = "checkpoint_loses_weights"

    def __init__(self, training: Training, imports: ImportHooks, precision: PrecisionWatcher, scratch: Path) -> None:
        super().__init__(training)
        self._precision, self._folder = precision, scratch / "round-trip" / "checkpoint-1"
        self._accelerator: Any = None
        self._used_at: Place | None = None
        self._written: dict[Path, set[Path]] = {}  # by the script's own calls of save_state
        self._was_tried = False
        self._result: Finding | Unchecked | None = None
        for name in ("register_save_state_pre_hook", "register_load_state_pre_hook", "register_for_checkpointing"):
            imports.intercept(f"accelerate.accelerator:Accelerator.{name}", self._use)
        imports.intercept("accelerate.accelerator:Accelerator.load_state", self._use)
        imports.intercept("accelerate.accelerator:Accelerator.save_state", self._save)
        imports.intercept("accelerate.accelerator:Accelerator.prepare", self._prepare)

    def try_once(self) -> None:
        """Without a sign that the script relies on accelerate's checkpoints, their faults would not be its own."""
        if self._was_tried or self._used_at is None or not self.training.steps:
            return
        self._was_tried = True
        tensors = list(self.training.trained())
        if self._accelerator.distributed_type in ("DEEPSPEED", "FSDP") or self.training.reached.isdisjoint(tensors):
            self._result = Unchecked(self.kind, "The optimizer updates copies or shards of the model's tensors.")
            return
        if self._accelerator.num_processes > 1 or not hasattr(self._accelerator, "project_configuration"):
            self._result = Unchecked(self.kind, "This needs a single process, and accelerate 0.16 or later.")
            return
        with self.training.unwatched(), self._undone(tensors):
            self._result = self._round_trip(tensors)
        shutil.rmtree(self._folder, ignore_errors=True)

    def wants_more_steps(self) -> bool:
        """The script's first checkpoint would show whether it saves what accelerate does not know of."""
        if self._was_tried or not self._accelerator:
            return False
        prepared = {tensor for model in self._accelerator._models for tensor in model.parameters()}
        return not prepared.issuperset(self.training.trained())

    def verdict(self) -> Iterator[Finding | Unchecked]:
        if not self._was_tried:
            reason = "The script has no save or load hooks of accelerate's, and did not call save_state in these steps."
            yield Unchecked(self.kind, reason)
        elif isinstance(self._result, Finding) and (added := self._added_by_script(self._result)):
            yield Unchecked(self.kind, f"The script adds {added} to its checkpoints by itself, outside the hooks.")
        elif self._result:
            yield self._result

    def _round_trip(self, tensors: list[torch.Tensor]) -> Finding | Unchecked | None:
        accelerator, stage = self._accelerator, "Saving"
        for tensor in tensors:  # as long training would, or hooks that bring back the first weights might pass
            tensor.data.add_((tensor.data.abs() + 0.1) * torch.rand_like(tensor), alpha=0.1)
        values = _copies_of(tensors)
        try:
            accelerator.save_state(str(self._folder))
            for tensor in values:
                tensor.data.add_(tensor.data.abs() + 1)
            stage = "Loading"
            accelerator.load_state(str(self._folder))
        except NameError as error:
            return Unchecked(self.kind, f"The hooks cannot be called this early. {describe_error(error)}")
        except (Exception, SystemExit) as error:
            lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
            place = self.names.innermost(reversed(lines))
            lost = _differing(values) if stage == "Loading" else []
            return self._finding(f"{stage} a checkpoint fails with {describe_error(error)}", lost, place)

        if half := [
            item for item, value in values.items() if item.dtype in HALF_COSTS and value.dtype not in HALF_COSTS
        ]:
            when, fix = "They are cast by saving and loading a checkpoint.", "At the end of the hook that casts them:"
            self._precision.found(half, when, fix, self._precision.cast_at(half[0]) or self._used_at or Place())
            values = {tensor: value.to(tensor.dtype) for tensor, value in values.items()}
        if not (lost := _differing(values)):
            return None
        summary = f"Saving and loading does not restore {len(lost):,} of the {counted(len(values), 'trained tensor')}."
        finding = self._finding(summary, lost, Place())
        if not _differing(values, tolerance=0.01):
            finding.summary += " They come back rounded."
            finding.cost = "Each resume loses the updates that half precision cannot hold."
            finding.fix = "Save the trained tensors in float32."
        elif not accelerator._save_model_state_pre_hook:
            finding.fix = "Put them in a module, and pass that to accelerator.prepare or register_for_checkpointing."
        return finding

    def _finding(self, summary: str, lost: list[torch.Tensor], place: Place) -> Finding:
        cost = "A resumed run fails, or goes on without what these tensors had learned."
        finding = Finding(self.kind, summary, cost, BY_ROLE, self.names.listed(lost))
        return finding.at(place if place.file else self._used_at or Place())

    @contextlib.contextmanager
    def _undone(self, tensors: list[torch.Tensor]) -> Iterator[None]:
        """Afterwards, put back the tensors' values, and whatever the hooks have cast, replaced or loaded."""
        accelerator = self._accelerator
        modules = [module for model in accelerator._models for module in model.modules()]
        optimizers = {held.optimizer() for held in self.training.held.values()} - {None}
        tables = [vars(item) for item in (accelerator, *modules, *optimizers)]
        tables += [table for module in modules for table in (module._parameters, module._buffers, module._modules)]
        entries = [(table, dict(table)) for table in tables]
        parameters = {*tensors, *(tensor for module in modules for tensor in module.parameters(recurse=False))}
        # Casting a module changes its gradients in place, so their storage is kept too.
        states = [
            (item, item.data, None if item.grad is None else item.grad.data, item.requires_grad) for item in parameters
        ]
        values = _copies_of(tensors)
        # With automatic names, accelerate would ignore our folder, and count this among the script's checkpoints.
        settings = accelerator.project_configuration
        accelerator.project_configuration = dataclasses.replace(settings, automatic_checkpoint_naming=False)
        try:
            yield
        finally:
            for table, entry in entries:
                table.update(entry)
            for tensor, data, gradient, requires_grad in states:
                tensor.grad = None
                tensor.data = data.copy_(values[tensor]) if tensor in values else data
                tensor.grad, tensor.requires_grad = gradient, requires_grad

    def _added_by_script(self, finding: Finding) -> str | None:
        added = (path for folder, known in self._written.items() for path in sorted(set(folder.rglob("*")) - known))
        needed = (path.name for path in added if path.suffix not in NOTE_SUFFIXES or path.name in finding.summary)
        return next(needed, None)

    def _prepare(self, prepare: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        self._accelerator = self._accelerator or accelerator
        return prepare(accelerator, *args, **kwargs)

    def _use(self, method: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if self._used_at is None:
            self._accelerator, self._used_at = accelerator, self.names.here()
        return method(accelerator, *args, **kwargs)

    def _save(self, save: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        folder = self._use(save, accelerator, *args, **kwargs)
        if self.training.is_watched:
            self._written.setdefault(Path(folder).absolute(), set(Path(folder).absolute().rglob("*")))
            self.try_once()
        return folder


def _copies_of(tensors: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    return {tensor: tensor.detach().to("cpu", copy=True) for tensor in tensors}


def _differing(values: dict[torch.Tensor, torch.Tensor], tolerance: float = 1e-5) -> list[torch.Tensor]:
    return [
        tensor
        for tensor, value in values.items()
        if tensor.shape != value.shape
        or not torch.allclose(tensor.detach().to(value), value, rtol=tolerance, atol=tolerance / 1000, equal_nan=True)
    ]
