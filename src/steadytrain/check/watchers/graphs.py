"""A trained model whose forward pass torch.compile cannot trace as one graph."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from steadytrain.check.report import Finding, Unchecked, describe_error
from steadytrain.check.training import Training
from steadytrain.check.watchers.watcher import Watcher

HAS_STANCES = hasattr(getattr(torch, "compiler", None), "set_stance")


def stop_compiling() -> None:
    """Compiled code would hide its modules, and take minutes to build."""
    if HAS_STANCES:
        torch.compiler.set_stance("force_eager")
    else:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"


class GraphWatcher(Watcher):
    kind = "graph_break"

    def __init__(self, training: Training, is_wanted: bool) -> None:
        super().__init__(training)
        self._is_wanted = is_wanted and HAS_STANCES
        self._covered: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._results: list[Finding | Unchecked] = []
        self._was_tried = False

    def before_forward(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A trained model is an outermost module that has trained tensors, and is given tensors to work on."""
        if not self._is_wanted or id(module) in self._covered or not torch.is_grad_enabled():
            return
        is_wrapper = isinstance(module, (torch._dynamo.OptimizedModule, torch.nn.parallel.DistributedDataParallel))
        if is_wrapper or all(map(callable, tree_flatten((args, kwargs))[0])):
            return
        if any(tensor in self.training.held for tensor in module.parameters()):
            self._covered.update({id(part): part for part in module.modules()})
            self._was_tried = True
            with self.training.unwatched(), torch.compiler.set_stance("default"):
                self._trace(module, args, kwargs)

    def verdict(self) -> Iterator[Finding | Unchecked]:
        yield from self._results
        if not HAS_STANCES:
            yield Unchecked(self.kind, "This needs torch 2.6 or later.")
        elif not self._is_wanted:
            yield Unchecked(self.kind, "Put --compile before the script's name to check this.")
        elif not self._was_tried:
            yield Unchecked(self.kind, "No module with trained tensors was called.")

    def _trace(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.names.learn([model])
        name = self.names.of(model)
        try:
            torch.compile(lambda: model(*args, **kwargs), backend="eager", fullgraph=True)()
        except torch._dynamo.exc.TorchDynamoException as error:
            lines = [(frame.filename, frame.lineno) for frame in reversed(getattr(error, "real_stack", None) or [])]
            where = f", at {lines[0][0]}:{lines[0][1]}" if lines else ""
            reason = str(error).strip().partition("\n")[0]
            summary = f"The forward pass of {name} is not one graph{where}: {reason}"
            cost = "Compiling with fullgraph fails. Without it, the model is cut into pieces and gains less."
            fix = (
                "Put logging and checks under `if not torch.compiler.is_compiling():`, and use torch.where\n"
                "in place of a branch on a tensor's value. Then check again, as only the first break is shown."
            )
            place = self.names.innermost(lines)
            finding = Finding(self.kind, summary, cost, fix, module=name)
            self._results.append(finding.at(place if place.file else self.names.here()))
        except Exception as error:
            self._results.append(Unchecked(self.kind, f"{name} could not be traced. {describe_error(error)}"))
        torch.compiler.reset()
