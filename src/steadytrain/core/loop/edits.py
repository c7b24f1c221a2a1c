"""Find what an edited script trains, or means to, without the run knowing: it would be neither saved nor resumed."""

import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn import Module, Parameter

from steadytrain.core.console import first_few, warn
from steadytrain.core.engine.ddp import Losses
from steadytrain.core.engine.optimizer import optimized_parameters
from steadytrain.core.errors import CallOrderError
from steadytrain.core.models.weights import Weights, original_parameter

HOW_TO_ADD = "call `weights.add(name, module)` before `run.prepare`, and before any optimizer of your own is made"
HOW_TO_SUM = "`run.backward` makes the one backward pass of each batch: have the loss function return the sum of all."


class EditWatch:
    """`doubt` gets what is probably a mistake, but may have been meant."""

    def __init__(self, weights: Weights, optimizer: torch.optim.Optimizer, doubt: Callable[[str], None]) -> None:
        self._weights, self._optimizer, self._doubt = weights, optimizer, doubt
        self._optimized = set(optimized_parameters(optimizer))
        self._known = self._optimized | set(weights.parameters().values())
        self._steps = 0
        self._hooks: list[Any] = []
        self._reached: set[Parameter] = set()
        self._is_our_pass = False
        self._compare_with_optimizer()

    def begin_step(self) -> None:
        """Looking costs time, so only steps 1, 2, 4, 8 and so on are watched."""
        self._steps += 1
        if self._steps.bit_count() == 1:
            trained = (parameter for parameter in self._optimized if parameter.requires_grad)
            self._hooks = [parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in trained]
            self._hooks.append(self._optimizer.register_step_pre_hook(_refuse_own_step))
            for name, other in self._other_optimizers():
                self._hooks.append(other.register_step_pre_hook(functools.partial(self._on_other_optimizer, name)))

    def backward(self, run_pass: Callable[[Callable[[], Losses]], Losses], compute: Callable[[], Losses]) -> Losses:
        """Run the forward and backward pass of one batch."""

        def watched() -> Losses:
            losses = compute()
            if not losses["loss"].requires_grad:
                raise CallOrderError("The loss depends on nothing that is trained. Is it detached, or under no_grad?")
            if self._hooks:
                self._reached |= _parameters_behind(losses["loss"])
            self._is_our_pass = True
            return losses

        try:
            return run_pass(watched)
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            raise CallOrderError(
                f"A second backward pass went through the same graph. {HOW_TO_SUM} Detach what is kept between batches."
            ) from error
        finally:
            self._is_our_pass = False

    def end_step(self, can_see_gradients: bool) -> None:
        if not self._hooks:
            return
        while self._hooks:
            self._hooks.pop().remove()
        reached = self._reached & self._optimized
        if can_see_gradients and reached and all(parameter.grad is None for parameter in reached):
            raise CallOrderError("The script clears the gradients before `run.update()`. Leave that to the run.")
        for name, other in self._other_optimizers():
            if (self._reached - self._known).intersection(optimized_parameters(other)):
                self._on_other_optimizer(name, other)
        self._look_for_strangers()
        if self._steps == 1 and (idle := self._idle_roles()):
            warn(f"The loss of the first step does not depend on {first_few(idle)}, so that was not trained in it.")
        self._reached.clear()

    def _compare_with_optimizer(self) -> None:
        named = self._weights.parameters()
        if unknown := self._optimized - set(named.values()):
            raise CallOrderError(
                f"The optimizer has {_spelled(unknown)}, which is frozen or not among the run's weights, so it would "
                f"never be saved. To train it, {HOW_TO_ADD}."
            )
        if missing := [name for name, parameter in named.items() if parameter not in self._optimized]:
            message = (
                f"The optimizer lacks {first_few(missing, 3)}, which would never be trained. Make the optimizer last, "
                "from all of `weights.parameters()`, or freeze those with `requires_grad_(False)`."
            )
            stepped_roles = {name.partition(".")[0] for name in named.keys() - set(missing)}
            held = self._weights.saved_parameters()
            if any(name.partition(".")[0] not in stepped_roles or named[name] not in held for name in missing):
                raise CallOrderError(message)
            self._doubt(message)
        rates = {parameter: group["lr"] for group in self._optimizer.param_groups for parameter in group["params"]}
        for name, parameter in named.items():
            added = self._weights.added.get(name.partition(".")[0])
            if added and added.lr not in (None, rates.get(parameter)):
                raise CallOrderError(f"`weights.add` gives {name} another learning rate than the script's optimizer.")

    def _other_optimizers(self) -> list[tuple[str, torch.optim.Optimizer]]:
        found = ((name, value) for name, value in _script_variables() if isinstance(value, torch.optim.Optimizer))
        return [(name, value) for name, value in found if value is not self._optimizer]

    def _on_other_optimizer(self, name: str, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """One that lies unused, as after an earlier stage, never gets here."""
        if theirs := set(optimized_parameters(optimizer)) - self._known:
            self._known |= theirs
            self._doubt(
                f"`{name}` is a second optimizer, which the run neither saves, resumes nor keeps alike on several "
                f"devices. To train {_spelled(theirs)} with a learning rate of its own, {HOW_TO_ADD}."
            )

    def _look_for_strangers(self) -> None:
        if strangers := self._reached - self._known:
            self._known |= strangers
            message = (
                f"The loss depends on {_spelled(strangers)}, which asks for gradients and is not in the optimizer. To "
                f"train it, {HOW_TO_ADD}. Otherwise freeze it with `requires_grad_(False)`."
            )
            # A pretrained network for a perceptual loss comes in evaluation mode, and is seldom frozen as well.
            resting = [item for _, item in _script_variables() if isinstance(item, Module) and not item.training]
            if not strangers <= {parameter for module in resting for parameter in module.parameters()}:
                raise CallOrderError(message)
            self._doubt(message)

    def _idle_roles(self) -> list[str]:
        models = self._weights.models.items()
        trained = {role: set(map(original_parameter, model.parameters())) & self._optimized for role, model in models}
        return [role for role, parameters in trained.items() if parameters and not parameters & self._reached]

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._is_our_pass:
            self._doubt(
                f"The script calls `backward` itself, so that gradient is not scaled as it must be. {HOW_TO_SUM}"
            )


def _refuse_own_step(*_: Any) -> None:
    raise CallOrderError(
        "The script calls `optimizer.step()`. Leave that to `run.update()`, or each step is made twice."
    )


def _parameters_behind(loss: torch.Tensor) -> set[Parameter]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    leaves = (node.variable for node in seen if type(node).__name__ == "AccumulateGrad")  # type: ignore[attr-defined]
    return {original_parameter(leaf) for leaf in leaves if isinstance(leaf, Parameter)}


def _script_variables() -> list[tuple[str, Any]]:
    """List what the calling functions hold, outermost first. Only there does an unregistered module have a name."""
    scopes = [dict(frame.f_locals) for frame, _ in traceback.walk_stack(inspect.currentframe())]
    callers = itertools.takewhile(lambda scope: not isinstance(scope.get("self"), EditWatch), reversed(scopes))
    kinds = (Module, torch.Tensor, torch.optim.Optimizer)
    return [(name, value) for scope in callers for name, value in scope.items() if issubclass(type(value), kinds)]


def _spelled(parameters: Collection[torch.Tensor]) -> str:
    names: dict[torch.Tensor, str] = {}
    for variable, value in _script_variables():
        members = value.named_parameters(variable) if isinstance(value, Module) else [(variable, value)]
        names = {member: f"`{name}`" for name, member in members if isinstance(member, torch.Tensor)} | names
    return first_few(sorted(names.get(item, f"a parameter of shape {list(item.shape)}") for item in parameters), 3)
