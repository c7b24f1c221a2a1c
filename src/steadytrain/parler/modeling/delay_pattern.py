"""The delay pattern, in which each codebook runs one step behind the last, and the loss over it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from steadytrain.parler.modeling.config import DecoderConfig, ParlerConfig

LABEL_PADDING = -100


def delay_codes(codes: Tensor, config: DecoderConfig) -> Tensor:
    """Turn a clip's (codebook, frames) codes into its (frames + codebooks, codebook) labels."""
    codebooks, frames = codes.shape
    labels = torch.full((frames + codebooks, codebooks), config.eos_token_id)
    for codebook, row in enumerate(codes):
        labels[:codebook, codebook] = config.bos_token_id
        labels[codebook : codebook + frames, codebook] = row
    return labels


def undelay_codes(delayed: Tensor, frames: int) -> Tensor:
    """Line up the first `frames` codes of (..., codebook, step) tokens."""
    rows = [delayed[..., codebook, codebook : codebook + frames] for codebook in range(delayed.shape[-2])]
    return torch.stack(rows, dim=-2)


def inputs_and_targets(labels: Tensor, config: ParlerConfig) -> tuple[Tensor, Tensor]:
    """What the decoder reads, and what it must predict: a codebook's codes and its first end token, no more."""
    inputs = F.pad(labels[:, :-1], (0, 0, 1, 0), value=config.decoder_start_token_id)
    inputs = inputs.masked_fill(inputs == LABEL_PADDING, config.pad_token_id)
    foregone = (labels == config.decoder.bos_token_id) | (inputs == config.decoder.eos_token_id)
    return inputs, labels.masked_fill(foregone, LABEL_PADDING)


def codebook_cross_entropy(logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
    """One loss for each codebook, from (step, codebook, vocabulary) logits and (step, codebook) targets."""
    if reduction not in ("mean", "sum"):
        raise ValueError(f"loss_reduction must be 'mean' or 'sum', not {reduction!r}")
    losses = F.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=LABEL_PADDING, reduction="none"
    )
    sums = losses.view_as(targets).sum(dim=0)
    return sums if reduction == "sum" else sums / (targets != LABEL_PADDING).sum(dim=0).clamp(min=1)


def combine_codebook_losses(losses: Tensor, weights: list[float] | None) -> Tensor:
    if weights is None:
        return losses.mean()
    return torch.stack([loss * weight for loss, weight in zip(losses, weights, strict=True)]).sum() / sum(weights)
