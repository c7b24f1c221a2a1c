"""Attention for the decoder, over tokens that are kept in a flat list so that padding need not be computed."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from steadytrain.parler.modeling.config import DecoderConfig

# cuDNN's kernel makes a plan for each new shape, which can take a second. Here most batches and every token bring one.
KERNELS_WITHOUT_PLANS = [
    *(SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION),
    *(SDPBackend.MATH, SDPBackend.OVERRIDEABLE),
]


class TokenGrid(NamedTuple):
    """Converts between a padded batch, which attention needs, and the list of tokens that other layers work on."""

    occupied: Tensor  # (batch, length)
    slots: Tensor | None = None  # the flat places of the tokens to keep; None keeps the padding too

    def pack(self, padded: Tensor) -> Tensor:
        tokens = padded.flatten(0, 1)
        return tokens if self.slots is None else tokens.index_select(0, self.slots)

    def unpack(self, tokens: Tensor) -> Tensor:
        batch, length = self.occupied.shape
        if self.slots is not None:
            tokens = tokens.new_zeros(batch * length, tokens.shape[1]).index_copy_(0, self.slots, tokens)
        return tokens.view(batch, length, -1)

    def dropout(self, tokens: Tensor, chance: float) -> Tensor:
        """Draw for the padding too, so that skipping it does not change which values are dropped."""
        if self.slots is None or not chance:
            return F.dropout(tokens, chance) if chance else tokens
        factors = F.dropout(tokens.new_ones(self.occupied.numel(), tokens.shape[1]), chance)
        return tokens * factors.index_select(0, self.slots)


def sinusoid_table(length: int, width: int, device: torch.device | None = None) -> Tensor:
    half = width // 2
    frequencies = torch.exp(torch.arange(half, device=device) * -(math.log(10_000) / (half - 1)))
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return F.pad(torch.cat([angles.cos(), angles.sin()], dim=1), (0, width % 2))


class SinusoidalPositions(nn.Module):
    """The table is stored in checkpoints, and is computed only for sequences that outgrow it."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        table = sinusoid_table(config.max_position_embeddings, config.hidden_size)
        self.weights = nn.Parameter(table, requires_grad=False)

    def forward(self, length: int) -> Tensor:
        if length <= len(self.weights):
            return self.weights[:length]
        return sinusoid_table(length, self.weights.shape[1], self.weights.device).to(self.weights.dtype)


class Rotation(NamedTuple):
    """Rotary position embedding, which pairs the two halves of each head."""

    cos: Tensor
    sin: Tensor

    def turn(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return torch.cat(turned, dim=-1).to(heads.dtype)


def rotation_at(positions: Tensor, config: DecoderConfig) -> Rotation:
    """`positions` is (batch, length). Angles stay in float32: half precision cannot count to a few thousand."""
    exponents = torch.arange(0, config.head_size, 2, device=positions.device) / config.head_size
    angles = positions[:, None, :, None] * (1 / config.rope_theta**exponents)
    return Rotation(angles.cos(), angles.sin())


class KeyValueCache:
    """One attention's keys and values during generation, in buffers that are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    def append(self, keys: Tensor, values: Tensor) -> None:
        batch, heads, added, width = keys.shape
        if not self.length:
            self.keys, self.values = keys.new_empty(2, batch, heads, self.capacity, width)
        self.keys[:, :, self.length : self.length + added] = keys
        self.values[:, :, self.length : self.length + added] = values
        self.length += added

    def read(self) -> tuple[Tensor, Tensor]:
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


class AttentionContext(NamedTuple):
    """What every layer needs besides its input."""

    grid: TokenGrid
    rotation: Rotation | None
    memory: Tensor  # what cross-attention reads: (batch, length, width)
    memory_mask: Tensor  # (batch, 1, 1, length)
    self_mask: Tensor | None = None  # None: plainly causal


class GroupedAttention(nn.Module):
    """Attention in which consecutive query heads may share a key and value head."""

    def __init__(self, config: DecoderConfig, key_value_heads: int) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.group_size = config.num_attention_heads // key_value_heads
        self.dropout = config.attention_dropout
        self.k_proj = nn.Linear(config.hidden_size, key_value_heads * config.head_size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, key_value_heads * config.head_size, bias=False)
        self.q_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.out_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (-1, self.head_size)).transpose(1, 2)

    def attend(
        self, tokens: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, context: AttentionContext
    ) -> Tensor:
        queries = self.split_heads(context.grid.unpack(self.q_proj(tokens)))
        if context.rotation is not None:
            queries = context.rotation.turn(queries)
        if self.group_size > 1:  # CUDA's fused kernels do not take `enable_gqa` together with a mask
            keys, values = keys.repeat_interleave(self.group_size, 1), values.repeat_interleave(self.group_size, 1)
        with sdpa_kernel(KERNELS_WITHOUT_PLANS):
            attended = F.scaled_dot_product_attention(
                queries, keys, values, mask, dropout_p=self.dropout if self.training else 0.0, is_causal=mask is None
            )
        return self.out_proj(context.grid.pack(attended.transpose(1, 2).flatten(2)))


class CausalAttention(GroupedAttention):
    def forward(self, tokens: Tensor, context: AttentionContext, cache: KeyValueCache | None = None) -> Tensor:
        keys = self.split_heads(context.grid.unpack(self.k_proj(tokens)))
        values = self.split_heads(context.grid.unpack(self.v_proj(tokens)))
        if context.rotation is not None:
            keys = context.rotation.turn(keys)
        if cache is not None:
            cache.append(keys, values)
            keys, values = cache.read()
        return self.attend(tokens, keys, values, context.self_mask, context)


class MemoryAttention(GroupedAttention):
    """Cross-attention. With rope, Parler-TTS turns the queries here but not the keys."""

    def forward(self, tokens: Tensor, context: AttentionContext, cache: KeyValueCache | None = None) -> Tensor:
        if cache is not None and cache.length:
            keys, values = cache.read()
        else:
            keys, values = self.split_heads(self.k_proj(context.memory)), self.split_heads(self.v_proj(context.memory))
            if cache is not None:
                cache.append(keys, values)
        return self.attend(tokens, keys, values, context.memory_mask, context)
