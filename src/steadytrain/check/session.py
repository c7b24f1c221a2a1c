"""Follow the script's forward passes, backward passes and steps, tell the watchers, and stop it in time."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from steadytrain.check.command import ABRUPT_END, REPORT_FILE, SECOND_REQUEST_FILE
from steadytrain.check.cpu_fp16 import take_gpu_path_on_cpu
from steadytrain.check.names import Names
from steadytrain.check.report import KINDS, MOST_STEPS, USUAL_STEPS, Finding, Report, Request, Unchecked
from steadytrain.check.training import Training
from steadytrain.check.watchers.checkpoint import CheckpointWatcher
from steadytrain.check.watchers.clipping import ClippingWatcher
from steadytrain.check.watchers.graphs import GraphWatcher, stop_compiling
from steadytrain.check.watchers.leftovers import LeftoverWatcher
from steadytrain.check.watchers.nonfinite import NonfiniteWatcher
from steadytrain.check.watchers.precision import PrecisionWatcher
from steadytrain.check.watchers.resume import ResumeWatcher
from steadytrain.check.watchers.schedule import ScheduleWatcher
from steadytrain.check.watchers.untrained import UntrainedWatcher
from steadytrain.isolation.patching import ImportHooks, intercept

MOST_PASSES_IN_A_STEP = 1024
NO_STEP = (
    "No torch optimizer took a step, so nothing was checked. The run may be finished already, "
    "or train in processes of its own."
)


class Calls(threading.local):
    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []


class Session:
    def __init__(self, request: Request, script: Path, scratch: Path, imports: ImportHooks) -> None:
        self._request, self._scratch, self._process = request, scratch, os.getpid()
        self._training = training = Training(Names(script))
        self._precision = PrecisionWatcher(training, imports, request.mixed_precision)
        self._checkpoint = CheckpointWatcher(training, imports, self._precision, scratch)
        self._nonfinite = NonfiniteWatcher(training)
        self._resume = ResumeWatcher(training, imports, request)
        self._watchers = [
            self._precision,
            ClippingWatcher(training, imports),
            UntrainedWatcher(training),
            self._checkpoint,
            self._nonfinite,
            LeftoverWatcher(training),
            ScheduleWatcher(training),
            self._resume,
            GraphWatcher(training, request.compile),
        ]

        self._calls = Calls()
        self._leaves: dict[torch.Tensor, None] | None = None  # of the backward pass under way
        self._stepping: list[torch.optim.Optimizer] = []
        self._step_tensors: list[torch.Tensor] = []
        self._passes_at_step = 0
        self._has_evaluated = False

        take_gpu_path_on_cpu(imports)
        stop_compiling()
        # torch 2.0's __call__ is the same function as _call_impl, where later ones call that by name.
        is_alias = torch.nn.Module.__call__ is torch.nn.Module._call_impl
        intercept(torch.nn.Module, "__call__" if is_alias else "_call_impl", self._forward)
        intercept(torch.autograd, "backward", self._backward)
        intercept(torch.optim.Optimizer, "add_param_group", self._add_group)
        for name in ("spawn", "start_processes"):
            intercept(torch.multiprocessing, name, _run_here)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        os.register_at_fork(after_in_child=lambda: setattr(training, "is_watched", False))

    def end(self, error: str | None) -> NoReturn:
        """The script has come to its own end."""
        self._training.has_ended = error is None
        self._nonfinite.script_gave_up()
        self._stop(error)

    def _stop(self, error: str | None = None) -> NoReturn:
        """Leave at once: the script's own clean-up would save and upload."""
        if os.getpid() == self._process:
            self._write_report(error)
            if second := self._resume.second_run():
                (self._scratch / SECOND_REQUEST_FILE).write_text(json.dumps(second))
        for stream in (sys.stdout, sys.stderr):
            if not getattr(stream, "closed", False):
                stream.flush()
        os._exit(0)

    def _write_report(self, error: str | None) -> None:
        steps = self._training.steps
        results = [result for watcher in self._watchers for result in watcher.verdict()]
        findings = [result for result in results if isinstance(result, Finding)]
        unchecked = [result for result in results if isinstance(result, Unchecked)]
        unchecked = unchecked if steps else []  # without a step, their reasons would mislead
        mentioned = {finding.kind for finding in findings} | {item.kind for item in unchecked}
        silent = [kind for kind in KINDS if kind not in mentioned]
        if is_cut_short := bool(error or not steps or self._nonfinite.finding):
            unchecked += [Unchecked(kind, "The run ended too early to tell.") for kind in silent]
        error = error or (None if steps or findings else NO_STEP)
        report = Report(self._request.script, findings, [] if is_cut_short else silent, unchecked, steps, error)
        (self._scratch / "partial").write_text(report.to_json())
        (self._scratch / "partial").replace(self._scratch / REPORT_FILE)

    def _has_seen_enough(self) -> bool:
        training = self._training
        if training.passes - self._passes_at_step > MOST_PASSES_IN_A_STEP or self._resume.has_answer():
            return True
        if self._request.steps:
            return training.steps >= self._request.steps
        is_open = training.steps < USUAL_STEPS or any(watcher.wants_more_steps() for watcher in self._watchers)
        return training.steps >= MOST_STEPS or not is_open

    def _stop_if_nonfinite(self) -> None:
        if self._nonfinite.finding:
            self._stop()

    def _forward(self, call: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._training.is_watched:
            return call(module, *args, **kwargs)
        outer = self._calls.modules
        if not outer:
            self._training.names.saw_model(module)
            self._has_evaluated |= self._is_evaluated(module)
        for watcher in self._watchers if self._leaves is None else ():
            watcher.before_forward(module, args, kwargs)
        self._nonfinite.now_inside(module)
        outer.append(module)
        try:
            output = call(module, *args, **kwargs)
        finally:
            outer.pop()
        self._nonfinite.now_inside(outer[-1] if outer else None)
        self._nonfinite.after_forward(module, (args, kwargs), output, len(outer))
        self._stop_if_nonfinite()
        return output

    def _is_evaluated(self, model: torch.nn.Module) -> bool:
        held = self._training.held
        return not torch.is_grad_enabled() and any(item in held and held[item].steps for item in model.parameters())

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        """The run is stopped here rather than at its last step, to see the validation and saving that follow that."""
        if not self._training.is_watched:
            return backward(tensors, *args, **kwargs)
        roots = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        is_outermost = self._leaves is None  # reentrant activation checkpointing starts passes within a pass
        if is_outermost:
            for watcher in self._watchers:
                watcher.before_backward(roots)
            self._stop_if_nonfinite()
        leaves = self._leaves = {} if self._leaves is None else self._leaves
        nodes = list(_graph_of(roots))
        leaves.update({node.variable: None for node in nodes if hasattr(node, "variable")})
        hooks = [self._nonfinite.watch_node(node) for node in nodes if not hasattr(node, "variable")]
        try:
            backward(roots, *args, **kwargs)
        finally:
            self._leaves = None if is_outermost else leaves
            for hook in hooks:
                hook.remove()
        if is_outermost:
            self._after_backward(list(leaves))

    def _after_backward(self, leaves: list[torch.Tensor]) -> None:
        training = self._training
        training.passes += 1
        training.reached.update(training.held_among(leaves))
        self._precision.saw_validation |= self._has_evaluated
        if self._has_seen_enough():
            self._precision.after_backward(leaves)
            self._stop()
        for watcher in self._watchers:
            watcher.after_backward(leaves)
        self._stop_if_nonfinite()

    def _add_group(self, add: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        add(optimizer, *args, **kwargs)
        self._training.hold(optimizer)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """One optimizer may call another, or its base class. With a closure, the gradients are yet to come."""
        self._stepping.append(optimizer)
        if len(self._stepping) > 1 or not self._training.is_watched:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_update(optimizer)
            return None

        def watched(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._before_update(optimizer)
            return loss

        return ((optimizer, watched, *args[2:]), kwargs) if len(args) > 1 else (args, dict(kwargs, closure=watched))

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """A fused optimizer is called even for a step that it skips."""
        self._step_tensors = [] if getattr(optimizer, "found_inf", False) else self._training.hold(optimizer)
        if self._step_tensors and self._training.steps >= 2 * (self._request.steps or MOST_STEPS):
            self._stop()  # its gradients come from elsewhere than a backward pass
        for watcher in self._watchers if self._step_tensors else ():
            watcher.before_step(self._step_tensors)
        self._stop_if_nonfinite()

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        if self._stepping or not self._step_tensors or not self._training.is_watched:
            return
        for tensor in self._step_tensors:
            self._training.held[tensor].steps += 1
        self._passes_at_step = self._training.passes
        self._checkpoint.try_once()
        self._write_report(ABRUPT_END)  # in case the script takes the process down


def _run_here(start: Any, fn: Any, args: tuple[Any, ...] = (), nprocs: int = 1, *rest: Any, **settings: Any) -> None:
    """In a process of its own, training would be neither watched nor stopped."""
    if nprocs != 1:
        sys.exit(f"It asks for {nprocs} processes, and a check follows only one. Give it a single device.")
    fn(0, *args)


def _graph_of(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield each node of the autograd graph, starting from the inputs' side."""
    waiting = [root.grad_fn for root in roots if getattr(root, "grad_fn", None)]
    found = dict.fromkeys(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found:
                found[node] = None
                waiting.append(node)
    return reversed(found)
