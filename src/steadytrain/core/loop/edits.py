"""Find what an edited script trains, or means to, without the run knowing: it would be neither saved nor resumed."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_pre_hook

from steadytrain.core.console import first_few, warn
from steadytrain.core.engine.ddp import Engine, Losses
from steadytrain.core.engine.optimizer import optimized_parameters
from steadytrain.core.engine.several import ExtraOptimizer, loss_key
from steadytrain.core.errors import CallOrderError
from steadytrain.core.models.weights import Weights

HOW_TO_ADD = "call `weights.add(name, module)` before `run.prepare`, and before any optimizer of your own is made"
HOW_TO_SUM = "`run.backward` makes the one backward pass of each batch: have the loss function return the sum of all."


class EditWatch:
    """Stops a script that trains beside the run, or leaves something out of it."""

    def __init__(self, weights: Weights, optimizer: torch.optim.Optimizer, extra: Mapping[str, ExtraOptimizer]) -> None:
        self._weights, self._optimizers = weights, [optimizer, *(part.optimizer for part in extra.values())]
        self.loss_keys = ["loss", *map(loss_key, extra)]  # of the losses that are trained on
        self._steps = 0
        self._hooks: list[Any] = []
        self._reached: set[Parameter] = set()
        self._is_our_pass = self._is_our_step = False
        self._compare_with_optimizer()

    def watch_optimizers(self) -> torch.utils.hooks.RemovableHandle:
        """Refuse every optimizer step but the run's own, until the handle is removed."""
        return register_optimizer_step_pre_hook(self._on_optimizer_step)

    def begin_step(self, is_watched: bool) -> None:
        """Walking the graph costs time, so only some steps are watched."""
        self._steps += 1
        while self._hooks:  # of a step that `break` has left
            self._hooks.pop().remove()
        if is_watched:
            trained = (item for other in self._optimizers for item in optimized_parameters(other) if item.requires_grad)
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

    def before_backward(self, losses: Losses) -> None:
        if not (trained := [losses[key] for key in self.loss_keys if key in losses and losses[key].requires_grad]):
            raise CallOrderError("The loss depends on nothing that is trained. Is it detached, or under no_grad?")
        if self._hooks:
            self._reached |= _parameters_behind(trained)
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
        is_alone = len(self._optimizers) == 1  # one of several may sit out
        if is_alone and engine.keeps_gradients and self._reached and all(item.grad is None for item in self._reached):
            raise CallOrderError("The script clears the gradients before `run.update()`. Leave that to the run.")
        if is_alone and self._steps == 1 and (unused := self._unused_roles(optimized)):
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
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
        owners = Counter(item for optimizer in self._optimizers for item in set(optimized_parameters(optimizer)))
        if shared := [name for name, parameter in named.items() if owners[parameter] > 1]:
            raise CallOrderError(f"Two optimizers have {first_few(shared, 3)}. Give each its own weights.")
        if not self._optimizers[0].param_groups:
            raise CallOrderError("`run.add_optimizer` has taken all the weights. Give one optimizer to `run.prepare`.")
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
        if optimizer in self._optimizers:
            raise CallOrderError(
                "The script calls `optimizer.step()`. Leave that to `run.update()`, or each step is made twice."
            )
        # An optimizer over plain tensors is an inner loop, such as a search for latents, and keeps nothing.
        if theirs := [item for item in optimized_parameters(optimizer) if isinstance(item, Parameter)]:
            raise CallOrderError(
                f"The script steps a second optimizer, {type(optimizer).__name__} over {_by_shape(theirs)}, which the "
                "run neither saves, resumes nor keeps alike on several devices. Before `run.prepare`, call "
                "`weights.add(name, module)` and `run.add_optimizer(name, optimizer)`, and leave the step to the run."
            )

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._is_our_pass:
            raise CallOrderError(
                f"The script calls `backward` itself, so that gradient is not scaled as it must be. {HOW_TO_SUM}"
            )


def _parameters_behind(losses: list[torch.Tensor]) -> set[Parameter]:
    seen, waiting = set(), [loss.grad_fn for loss in losses]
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
