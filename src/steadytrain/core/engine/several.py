"""The backward pass and the step of a run with several optimizers, on one device or with data parallelism."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch._functorch.config
from accelerate import Accelerator
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from steadytrain.core.engine.ddp import Engine, Losses, TrainedModels
from steadytrain.core.engine.exchange import average_gradients, broadcast_from_first_rank
from steadytrain.core.engine.optimizer import optimized_parameters
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.models.precision import loss_scaler


class ExtraOptimizer(NamedTuple):
    optimizer: torch.optim.Optimizer
    max_grad_norm: float


def loss_key(name: str) -> str:
    """Return the key under which a loss function gives the loss of this optimizer."""
    return f"{name}_loss"


class SeveralOptimizersEngine(Engine):
    """Each loss reaches only its optimizer's weights. DDP allows one backward pass a batch, so it is not used."""

    def __init__(
        self,
        accelerator: Accelerator,
        models: TrainedModels,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float,
        extra: Mapping[str, ExtraOptimizer],
        ranks: Ranks,
    ) -> None:
        self.module, self.optimizer, self._extra = models, optimizer, extra
        self._ranks, self._scaler = ranks, loss_scaler(accelerator)
        self._by_loss = {"loss": ExtraOptimizer(optimizer, max_grad_norm)}
        self._by_loss |= {loss_key(name): part for name, part in extra.items()}
        self._owned = {key: optimized_parameters(part.optimizer) for key, part in self._by_loss.items()}
        self.parameters = [item for owned in self._owned.values() for item in owned]
        torch._functorch.config.donated_buffer = False  # or a compiled model allows only one backward pass
        if ranks.count > 1:
            broadcast_from_first_rank(self.parameters)

    def backward(self, compute: Callable[[], Losses], share: float, is_last: bool) -> Losses:
        losses = self.module(compute)
        due = [key for key in reversed(self._owned) if key in losses and losses[key].requires_grad]
        for key in due:
            # The exchange takes the mean over ranks, and the shares ask for the sum.
            scaled = self._scaler.scale(losses[key] * (share * self._ranks.count))
            owned = [item for item in self._owned[key] if item.requires_grad]
            if share and owned:  # a batch that only keeps this rank in step must not wake an optimizer
                scaled.backward(inputs=owned, retain_graph=key != due[-1])
        if is_last and self._ranks.count > 1:
            average_gradients(self.parameters, self._ranks)
        return losses

    def step(self, rates: list[float]) -> float:
        """Step all optimizers that have gradients, or none if any gradient is not finite."""
        groups = (group for part in self._by_loss.values() for group in part.optimizer.param_groups)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        norms = {}
        for key, owned in self._owned.items():
            if gradients := [item.grad for item in owned if item.grad is not None]:
                self._scaler.unscale_(self._by_loss[key].optimizer)
                norms[key] = get_total_norm(gradients)
        lengths = {key: norm.item() for key, norm in norms.items()}
        if is_finite := all(map(math.isfinite, lengths.values())):
            for key, length in lengths.items():
                optimizer, limit = self._by_loss[key]
                if 0 < limit < length:
                    clip_grads_with_norm_(self._owned[key], limit, norms[key])
                optimizer.step()
        if norms:
            self._scaler.update()
        self.figures = {}
        for name, (optimizer, _) in self._extra.items():
            if (key := loss_key(name)) in lengths:
                self.figures |= {f"{name}_lr": optimizer.param_groups[0]["lr"], f"{name}_grad_norm": lengths[key]}
        return lengths.get("loss", 0.0) if is_finite else math.inf

    def clear_gradients(self) -> None:
        for optimizer, _ in self._by_loss.values():
            optimizer.zero_grad(set_to_none=True)
