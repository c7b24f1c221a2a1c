"""The options of the optimizer and of the learning rate's schedule."""

from dataclasses import dataclass
from typing import Any

from steadytrain.core.console import warn
from steadytrain.core.errors import InputError, import_extra
from steadytrain.core.launcher import launcher_uses
from steadytrain.core.options.fields import BaseOptions, option

USUAL_WARMUP = 500
SCHEDULE_NAMES = (
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
)


@dataclass(kw_only=True)
class OptimizerOptions(BaseOptions):
    """Optimizer and learning rate."""

    learning_rate: float = option(
        1e-4, "The learning rate at the top of the schedule; unless given, 1 for Prodigy.", at_least=0, formerly=1e-4
    )
    scale_lr: bool = option(False, "Multiply the learning rate by the samples in a step, over all devices.")
    lr_scheduler: str = option("constant", "How the learning rate changes.", choices=SCHEDULE_NAMES)
    lr_warmup_steps: int = option(
        USUAL_WARMUP,
        "Steps of warm-up from zero; unless given, at most a tenth of the run. 'constant' has none.",
        at_least=0,
        formerly=USUAL_WARMUP,
    )
    lr_num_cycles: int = option(1, "Cycles of the 'cosine_with_restarts' schedule.", at_least=1)
    lr_power: float = option(1.0, "Exponent of the 'polynomial' schedule.", at_least=0)
    adam_beta1: float = option(0.9, "Decay of the running mean of gradients.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "Decay of the running mean of squared gradients.", at_least=0, below=1)
    adam_weight_decay: float = option(0.01, "Decoupled weight decay.", at_least=0)
    adam_epsilon: float = option(1e-8, "Keeps the update's denominator away from zero.", above=0)
    use_8bit_adam: bool = option(False, "Hold Adam's moments in 8 bits. Needs bitsandbytes.")
    max_grad_norm: float = option(1.0, "Scale longer gradients down to this norm; 0 turns that off.", at_least=0)
    optimizer: str = option(
        "AdamW", "AdamW; Adafactor, which holds less; or Prodigy, which finds its own rate and needs prodigyopt."
    )
    prodigy_beta3: float | None = option(None, "Decay of Prodigy's step size estimate; the root of beta2 if unset.")
    prodigy_decouple: bool = option(True, "Apply Prodigy's weight decay apart from the gradient.")
    prodigy_use_bias_correction: bool = option(True, "Correct the bias of Prodigy's moments.")
    prodigy_safeguard_warmup: bool = option(True, "Keep a warm-up from inflating Prodigy's step size.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_optimizer()
        self._check_schedule()

    def _check_optimizer(self) -> None:
        if (kind := self.optimizer.lower()) not in ("adamw", "adafactor", "prodigy"):
            hint = " For that one, pass --use_8bit_adam instead." if kind == "adamw8bit" else ""
            raise InputError(f"--optimizer must be Adafactor, AdamW or Prodigy, not {self.optimizer!r}.{hint}")
        reason = f"with {self.optimizer}"
        if kind != "adamw":
            if launcher_uses("DEEPSPEED"):
                raise InputError(f"--optimizer: Only AdamW works under DeepSpeed, not {self.optimizer}.")
            self.note_unused(reason, "use_8bit_adam")
            self.use_8bit_adam = False
        if kind == "adafactor":
            self.note_unused(reason, "adam_beta1", "adam_beta2", "adam_epsilon")
        if not self.uses_prodigy:
            self.note_unused(reason, *(name for name in vars(self) if name.startswith("prodigy_")))
            return
        import_extra("prodigyopt", "--optimizer prodigy")
        if "learning_rate" not in self.given and self.learning_rate <= 0.1:
            self.learning_rate = 1.0
        if not self.learning_rate:
            raise InputError("Prodigy needs a --learning_rate above 0. It expects 1.")
        if self.learning_rate <= 0.1:
            warn(f"Prodigy expects a --learning_rate near 1; at {self.learning_rate} it will hardly learn.")

    def _check_schedule(self) -> None:
        reason = f"with {self.flag('lr_scheduler')} {self.lr_scheduler}"
        if not launcher_uses("DEEPSPEED"):  # its config may name another schedule
            self.note_unused_warmup()
        if self.lr_scheduler != "cosine_with_restarts":
            self.note_unused(reason, "lr_num_cycles")
        if self.lr_scheduler != "polynomial":
            self.note_unused(reason, "lr_power")
        elif self.learning_rate <= 1e-7:
            raise InputError(
                f"{self.flag('lr_scheduler')} polynomial ends at 1e-7, so the learning rate must be higher."
            )

    @property
    def uses_prodigy(self) -> bool:
        return self.optimizer.lower() == "prodigy"

    def note_unused_warmup(self) -> None:
        if self.lr_scheduler == "constant" and self.lr_warmup_steps:
            reason = f"with {self.flag('lr_scheduler')} constant; constant_with_warmup uses it"
            self.note_unused(reason, "lr_warmup_steps")

    def resolve_warmup(self, total_steps: int) -> dict[str, Any]:
        """Fit the default to the run. It is recorded, so that it stays when the run is extended."""
        if "lr_warmup_steps" in self.given or self.lr_warmup_steps != USUAL_WARMUP:
            return {}
        return {"lr_warmup_steps": 0 if self.lr_scheduler == "constant" else min(USUAL_WARMUP, total_steps // 10)}

    def warmup_steps(self, total_steps: int) -> int:
        return self.lr_warmup_steps

    def group_settings(self, role: str) -> dict[str, Any]:
        """Return what the optimizer does differently for this role's parameters."""
        return {}
