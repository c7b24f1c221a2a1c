"""The options of a trainer that offers other optimizers beside AdamW."""

import os
from dataclasses import dataclass

from steadytrain.core.console import warn
from steadytrain.core.errors import InputError, import_extra
from steadytrain.core.options.fields import option
from steadytrain.core.options.shared import OptimizerOptions


@dataclass(kw_only=True)
class OptimizerChoice(OptimizerOptions):
    """Optimizer and learning rate."""

    optimizer: str = option(
        "AdamW", "AdamW; Adafactor, which holds less; or Prodigy, which finds its own rate and needs prodigyopt."
    )
    prodigy_beta3: float | None = option(None, "Decay of Prodigy's step size estimate; the root of beta2 if unset.")
    prodigy_decouple: bool = option(True, "Apply Prodigy's weight decay apart from the gradient.")
    prodigy_use_bias_correction: bool = option(True, "Correct the bias of Prodigy's moments.")
    prodigy_safeguard_warmup: bool = option(True, "Keep a warm-up from inflating Prodigy's step size.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (kind := self.optimizer.lower()) not in ("adamw", "adafactor", "prodigy"):
            hint = " For that one, pass --use_8bit_adam instead." if kind == "adamw8bit" else ""
            raise InputError(f"--optimizer must be Adafactor, AdamW or Prodigy, not {self.optimizer!r}.{hint}")
        reason = f"with {self.optimizer}"
        if kind != "adamw":
            if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
                raise InputError(f"--optimizer: Only AdamW works under DeepSpeed, not {self.optimizer}.")
            self.note_unused(reason, "use_8bit_adam")
            self.use_8bit_adam = False
        if kind == "adafactor":
            self.note_unused(reason, "adam_beta1", "adam_beta2", "adam_epsilon")
        if not self.uses_prodigy:
            self.note_unused(reason, *(name for name in vars(self) if name.startswith("prodigy_")))
            return
        import_extra("prodigyopt", "--optimizer prodigy")
        if not self.learning_rate:
            raise InputError("Prodigy needs a --learning_rate above 0. It expects 1.")
        if self.learning_rate <= 0.1:
            warn(f"Prodigy expects a --learning_rate near 1; at {self.learning_rate} it will hardly learn.")

    @property
    def uses_prodigy(self) -> bool:
        return self.optimizer.lower() == "prodigy"
