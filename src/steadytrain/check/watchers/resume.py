"""A resume that shows samples again which the interrupted epoch had shown already.

If the script saves within an epoch, it is started a second time, to resume from there.
"""

from __future__ import annotations

import argparse
import io
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from steadytrain.check.epochs import Epoch, Epochs
from steadytrain.check.report import Finding, Interruption, Place, Request, Unchecked
from steadytrain.check.training import Training
from steadytrain.check.watchers.watcher import Watcher
from steadytrain.isolation.patching import ImportHooks, intercept

RESUME_FLAG = re.compile(r"--resume([-_]from)?([-_](checkpoint|ckpt))?")


class ResumeWatcher(Watcher):
    kind = "resume_repeats_samples"

    def __init__(self, training: Training, imports: ImportHooks, request: Request) -> None:
        super().__init__(training)
        self._request = request
        self._earlier = Interruption(*request.interruption) if request.interruption else None
        self._epochs = Epochs()
        self._first: Epoch | None = None  # that was trained on
        self._trained: Epoch | None = None  # last
        self._fetched_at_steps: list[int] = []
        self._resumed_at: Place | None = None
        self._resumed_step = 0
        self._is_moving = False
        self._has_saved = False
        self._interruption: Interruption | None = None
        self._checkpoint: str | None = None
        self._flag: argparse.Action | None = None
        intercept(torch.optim.Optimizer, "state_dict", self._save_optimizer)
        intercept(torch.optim.Optimizer, "load_state_dict", self._load_optimizer)
        intercept(torch, "save", self._save_file)
        intercept(argparse.ArgumentParser, "parse_known_args", self._parse)
        imports.intercept("accelerate.accelerator:Accelerator.save_state", self._save_state)
        imports.intercept("accelerate.accelerator:Accelerator.load_state", self._load_state)

    def after_backward(self, leaves: list[torch.Tensor]) -> None:
        if epoch := self._epochs.current:
            epoch.used[epoch.fetched - 1] = None
            self._first, self._trained = self._first or epoch, epoch

    def before_step(self, tensors: list[torch.Tensor]) -> None:
        if self._resumed_at and not self.training.steps:
            optimizer: Any = self.training.held[tensors[0]].optimizer()
            step = int(optimizer.state.get(tensors[0], {}).get("step", 0))
            # Steps that a loss scaler skipped would put the optimizer's count behind the script's own.
            self._resumed_step = step if any(value == step for _, value in self.names.numbers()) else 0
        if self._first and self._first is self._epochs.current and self._first.fetched not in self._fetched_at_steps:
            self._fetched_at_steps.append(self._first.fetched)

    def wants_more_steps(self) -> bool:
        return self._has_saved and not self._interruption and not self._resumed_at

    def has_answer(self) -> bool:
        """A second run is for this question alone."""
        is_foreseen = bool(self._first and self._first.is_plain)  # its whole order is known by the first step
        is_over = not self._resumed_at or self._trained is not self._first or is_foreseen or self._repeats()
        return bool(self._earlier and self.training.steps and is_over)

    def second_run(self) -> Request | None:
        if self._resumed_at or not self._interruption or int(os.environ.get("WORLD_SIZE", 1)) > 1:
            return None
        arguments, flag = self._request.arguments, self._flag
        if flag and not any(word.partition("=")[0] in flag.option_strings for word in arguments):
            arguments = [*arguments, flag.option_strings[-1], *[str(self._checkpoint)] * (flag.nargs != 0)]
        return self._request._replace(arguments=arguments, compile=False, interruption=self._interruption)

    def verdict(self) -> Iterator[Finding | Unchecked]:
        if not self._first:
            yield Unchecked(self.kind, "No step took numbered samples from a DataLoader.")
        elif self._resumed_at and (self._repeats() or self._starts_over()):
            summary = "After a resume, the epoch shows samples again that it had shown before the checkpoint."
            cost = "Each interruption gives some samples more weight than others, and changes the result."
            fix = (
                "Seed each epoch's order from the epoch's number, and skip the batches that were done:\n"
                "batches = accelerator.skip_first_batches(loader, step % steps_per_epoch * accumulation_steps)"
            )
            yield Finding(self.kind, summary, cost, fix).at(self._resumed_at)
        elif self._earlier and not self._resumed_at:
            yield Unchecked(self.kind, "Started again, the script loaded no optimizer. Give it the flag that resumes.")
        elif self._earlier and self._earlier.size != self._first.size:
            yield Unchecked(self.kind, "The resumed run has another data set, whose samples cannot be matched.")
        elif not self._earlier:
            yield Unchecked(self.kind, "This needs a new run on one process that saves its optimizer within an epoch.")

    def _repeats(self) -> bool:
        """A sampler of the script's own may draw with replacement, so only a replay from the start counts then."""
        earlier, epoch = self._earlier, self._first
        if not (earlier and epoch and earlier.size == epoch.size):
            return False
        if not epoch.is_plain:
            return len(earlier.samples) > 3 and epoch.samples()[: len(earlier.samples)] == earlier.samples
        # Of a large set in a new order, the few steps that are run would hardly meet one again.
        return not set(earlier.samples).isdisjoint(self._epochs.samples_to_the_end(epoch))

    def _starts_over(self) -> bool:
        """The checkpoint is the user's own, so only its step tells how far the epoch had come."""
        epoch, fetched, step = self._first, self._fetched_at_steps, self._resumed_step
        if self._earlier or not (epoch and epoch.is_plain and epoch.is_whole and len(fetched) > 1):
            return False
        per_step = fetched[1] - fetched[0]
        # The batches left at an epoch's end may make a step, be dropped, or be carried over.
        done = [step % max(steps, 1) * per_step for steps in (-(-epoch.length // per_step), epoch.length // per_step)]
        return next(iter(epoch.used)) < min(*done, step * per_step % epoch.length)

    def _save_optimizer(self, state_dict: Any, optimizer: Any) -> Any:
        self._is_moving = not self.training.passes  # accelerate moves a state to the device by saving and loading it
        if self.training.is_watched and self.training.steps:
            self._has_saved, self._checkpoint, self._interruption = True, None, None
            epoch = self._trained
            if epoch and epoch.fetched != epoch.length and sum(map(len, epoch.drawn[: epoch.fetched])) < epoch.size:
                self._interruption = Interruption(epoch.size, epoch.samples())
        return state_dict(optimizer)

    def _load_optimizer(self, load: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_moving or self.training.passes):
            self._resumed_at = self.names.here()
        self._is_moving = False
        return load(optimizer, *args, **kwargs)

    def _save_file(self, save: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if self._interruption and not self._checkpoint and self.training.is_watched:
            self._checkpoint = str(f.name if isinstance(f, io.IOBase) and hasattr(f, "name") else f)
        save(obj, f, *args, **kwargs)

    def _save_state(self, save: Any, *args: Any, **kwargs: Any) -> Any:
        folder = save(*args, **kwargs)
        self._checkpoint = str(folder) if self.training.is_watched else self._checkpoint
        return folder

    def _load_state(self, load: Any, *args: Any, **kwargs: Any) -> Any:
        self._resumed_at = self._resumed_at if self.training.passes else self.names.here()
        return load(*args, **kwargs)

    def _parse(self, parse: Any, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        flags = (action for action in parser._actions if any(map(RESUME_FLAG.fullmatch, action.option_strings)))
        self._flag = next(flags, self._flag)
        return parse(parser, *args, **kwargs)
