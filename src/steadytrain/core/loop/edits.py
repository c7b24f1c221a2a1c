"""Find what an edited script trains, or means to, without the run knowing: it would be neither saved nor resumed."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_pre_hook

from steadytrain.core.console import first_few, warn
from steadytrain.core.engine.ddp import Engine
from steadytrain.core.engine.optimizer import optimized_parameters
from steadytrain.core.errors import CallOrderError
from steadytrain.core.models.weights import Weights

HOW_TO_ADD = "call `weights.add(name, module)` before `run.prepare`, and before any optimizer of your own is made"
HOW_TO_SUM = "`run.backward` makes the one backward pass of each batch: have the loss function return the sum of all."


class EditWatch:
    """Stops a script that trains beside the run, or leaves something out of it."""

    def __init__(self, weights: Weights, optimizer: torch.optim.Optimizer) -> None:
        self._weights, self._optimizer = weights, optimizer
        self._steps = 0
        self._hooks: list[Any] = []
        self._reached: set[Parameter] = set()
        self._is_our_pass = self._is_our_step = False
        self._compare_with_optimizer()

    def watch_optimizers(self) -> torch.utils.hooks.RemovableHandle:
        """Refuse every optimizer step but the run's own, until the handle is removed."""
        return register_optimizer_step_pre_hook(self._on_optimizer_step)

    def begin_step(self) -> None:
        """Walking the graph costs time, so only steps 1, 2, 4, 8 and so on are watched."""
        self._steps += 1
        if self._steps.bit_count() == 1:
            trained = (parameter for parameter in optimized_parameters(self._optimizer) if parameter.requires_grad)
            self._hooks = [parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in trained]

    @contextlib.contextmanager
    def one_batch(self) -> Iterator[None]:
        """Enclose a batch's forward and backward pass."""
        try:
            yield
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            raise CallOrderError(
                f"A second backward pass went through the same graph. {HOW_TO_SUM} Detach what is kept between batches."
            ) from error
        finally:
            self._is_our_pass = False

    def before_backward(self, loss: torch.Tensor) -> None:
        if not loss.requires_grad:
            raise CallOrderError("The loss depends on nothing that is trained. Is it detached, or under no_grad?")
        if self._hooks:
            self._reached |= _parameters_behind(loss)
        self._is_our_pass = True

    def end_step(self, engine: Engine) -> None:
        if not self._hooks:
            return
        while self._hooks:
            self._hooks.pop().remove()
        optimized, self._reached = set(engine.parameters), set(map(engine.optimized, self._reached))
        if strangers := self._reached - optimized - set(self._weights.parameters().values()):
            raise CallOrderError(
                f"The loss depends on {_by_shape(strangers)}, asking for gradients and not in the optimizer. To train "
                f"such a module, {HOW_TO_ADD}. Otherwise freeze it with `requires_grad_(False)`."
            )
        if engine.keeps_gradients and self._reached and all(parameter.grad is None for parameter in self._reached):
            raise CallOrderError("The script clears the gradients before `run.update()`. Leave that to the run.")
        if self._steps == 1 and (unused := self._unused_roles(optimized)):
            warn(f"The loss of the first step does not depend on {first_few(unused)}, so that was not trained in it.")
        self._reached.clear()

    @contextlib.contextmanager
    def our_step(self) -> Iterator[None]:
        self._is_our_step = True
        try:
            yield
        finally:
            self._is_our_step = False

    def _compare_with_optimizer(self) -> None:
        named = self._weights.parameters()
        rates = {parameter: group["lr"] for group in self._optimizer.param_groups for parameter in group["params"]}
        if unknown := rates.keys() - set(named.values()):
            raise CallOrderError(
                f"The optimizer has {_by_shape(unknown)}, frozen or not among the run's weights, so never to be "
                f"saved. To train such a module, {HOW_TO_ADD}."
            )
        if missing := [name for name, parameter in named.items() if parameter not in rates]:
            raise CallOrderError(
                f"The optimizer lacks {first_few(missing, 3)}, which would never be trained. Make the optimizer last, "
                "from all of `weights.parameters()`, or freeze those with `requires_grad_(False)`."
            )
        for name, parameter in named.items():
            added = self._weights.added.get(name.partition(".")[0])
            if added and added.lr not in (None, rates[parameter]):
                raise CallOrderError(f"`weights.add` gives {name} another learning rate than the script's optimizer.")

    def _unused_roles(self, optimized: set[Parameter]) -> list[str]:
        models = self._weights.models.items()
        trained = {role: optimized.intersection(model.parameters()) for role, model in models}
        return [role for role, parameters in trained.items() if parameters and not parameters & self._reached]

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._is_our_step:
            return
        if optimizer is self._optimizer:
            raise CallOrderError(
                "The script calls `optimizer.step()`. Leave that to `run.update()`, or each step is made twice."
            )
        # An optimizer over plain tensors is an inner loop, such as a search for latents, and keeps nothing.
        if theirs := [item for item in optimized_parameters(optimizer) if isinstance(item, Parameter)]:
            raise CallOrderError(
                f"The script steps a second optimizer, {type(optimizer).__name__} over {_by_shape(theirs)}, which the "
                "run neither saves, resumes nor keeps alike on several devices. To train a module with a learning "
                f"rate of its own, {HOW_TO_ADD}."
            )

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._is_our_pass:
            raise CallOrderError(
                f"The script calls `backward` itself, so that gradient is not scaled as it must be. {HOW_TO_SUM}"
            )


def _parameters_behind(loss: torch.Tensor) -> set[Parameter]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    leaves = (node.variable for node in seen if type(node).__name__ == "AccumulateGrad")  # type: ignore[attr-defined]
    return {leaf for leaf in leaves if isinstance(leaf, Parameter)}


def _by_shape(parameters: Collection[torch.Tensor]) -> str:
    """The run has no name for what it was not given."""
    shapes = first_few([str(shape) for shape in sorted(list(item.shape) for item in parameters)], 3)
    return f"a parameter of shape {shapes}" if len(parameters) == 1 else f"parameters of shapes {shapes}"
