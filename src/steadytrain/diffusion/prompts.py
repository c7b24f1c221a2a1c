"""How each family of models turns prompts into conditioning."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from steadytrain.core.console import say
from steadytrain.core.run import Run
from steadytrain.diffusion.base_model import BaseModel
from steadytrain.diffusion.text_encoders import (
    T5TextEncoder,
    TextEncoder,
    final_states,
    penultimate_states,
    penultimate_states_and_pooled,
)


class Conditioning(NamedTuple):
    """A vector for each token and, in SDXL and SD3, one for the whole prompt."""

    tokens: torch.Tensor
    pooled: torch.Tensor | None = None


class Prompts(ABC):
    encoders: list[TextEncoder]

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Conditioning: ...

    def encode_ahead(self, texts: Sequence[str] | None) -> None:
        """Let the frozen encoders do all their work, one after the other, before the denoiser takes up memory."""
        if texts is None:
            return say("With this much data, the text encoders stay in memory and encode captions as they come.")
        for encoder in self.encoders:
            encoder.encode_ahead(texts)

    def unconditional(self, count: int) -> Conditioning:
        return self.encode([""] * count)

    def pipeline_arguments(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        """Spell out both halves of classifier-free guidance for a pipeline that has no text encoders."""
        arguments = {}
        for prefix, (tokens, pooled) in (("", self.encode(texts)), ("negative_", self.unconditional(len(texts)))):
            # A pipeline keeps its latents in the precision of these.
            arguments[f"{prefix}prompt_embeds"] = tokens.float()
            if pooled is not None:
                arguments[f"{prefix}pooled_prompt_embeds"] = pooled.float()
        return arguments


class SDPrompts(Prompts):
    def __init__(self, run: Run, base: BaseModel) -> None:
        self.encoders = [TextEncoder(run, base, "text_encoder", final_states)]

    def encode(self, texts: Sequence[str]) -> Conditioning:
        return Conditioning(*self.encoders[0](texts))


class SDXLPrompts(Prompts):
    """Two CLIPs side by side, of which the second gives the pooled vector."""

    def __init__(self, run: Run, base: BaseModel) -> None:
        self.encoders = [
            TextEncoder(run, base, "text_encoder", penultimate_states),
            TextEncoder(run, base, "text_encoder_2", penultimate_states_and_pooled),
        ]
        self._zeros_for_no_prompt = base.index.get("force_zeros_for_empty_prompt", True)

    def encode(self, texts: Sequence[str]) -> Conditioning:
        (first,), (second, pooled) = (encoder(texts) for encoder in self.encoders)
        return Conditioning(torch.cat([first, second], dim=-1), pooled)

    def unconditional(self, count: int) -> Conditioning:
        """SDXL was trained with zeros in place of a missing prompt."""
        empty = super().unconditional(count)
        zeros = (torch.zeros_like(part) for part in empty if part is not None)
        return Conditioning(*zeros) if self._zeros_for_no_prompt else empty


class SD3Prompts(Prompts):
    """Two CLIPs side by side, widened with zeros to T5's width, and then T5's tokens."""

    def __init__(self, run: Run, base: BaseModel, t5_length: int) -> None:
        self._t5_shape = (t5_length, base.config("transformer")["joint_attention_dim"])
        roles = ("text_encoder", "text_encoder_2")
        self.clips = [TextEncoder(run, base, role, penultimate_states_and_pooled) for role in roles]
        self._t5 = None
        if base.has("text_encoder_3"):
            self._t5 = T5TextEncoder(run, base, "text_encoder_3", t5_length)
        else:
            say("The model has no T5 encoder, so zeros take its place, as they do in the pipeline.")
        self.encoders = [self._t5, *self.clips] if self._t5 else self.clips

    def encode(self, texts: Sequence[str]) -> Conditioning:
        states, pooled = zip(*(clip(texts) for clip in self.clips), strict=True)
        clip_tokens = torch.cat(states, dim=-1)
        t5_tokens = self._t5(texts)[0] if self._t5 else clip_tokens.new_zeros(len(texts), *self._t5_shape)
        clip_tokens = pad(clip_tokens, (0, t5_tokens.shape[-1] - clip_tokens.shape[-1]))
        return Conditioning(torch.cat([clip_tokens, t5_tokens], dim=1), torch.cat(pooled, dim=-1))
