"""Activation checkpointing for the models of transformers."""

from typing import Any


def recompute_activations(model: Any) -> None:
    """Switch on the non-reentrant kind. transformers is renaming the method, and warns about the old name."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
