"""A Parler-TTS `config.json`."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from transformers.activations import ACT2FN

from steadytrain.core.errors import InputError

DECODER_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "ffn_dim",
    "num_attention_heads",
    "num_key_value_heads",
    "num_cross_attention_key_value_heads",
    "num_codebooks",
    "max_position_embeddings",
)


@dataclass
class DecoderConfig:
    """The keys of `decoder` that change a result, with the values that the format gives to absent ones."""

    vocab_size: int = 2049
    hidden_size: int = 1024
    num_hidden_layers: int = 24
    ffn_dim: int = 4096
    num_attention_heads: int = 16
    num_key_value_heads: int = 0  # 0: as many as attention heads
    num_cross_attention_key_value_heads: int = 0  # 0: as many as in self-attention
    num_codebooks: int = 4
    max_position_embeddings: int = 2048
    activation_function: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    layerdrop: float = 0.0
    rope_embeddings: bool = False
    rope_theta: float = 10_000.0
    use_fused_lm_heads: bool = False
    codebook_weights: list[float] | None = None
    pad_token_id: int = 2048
    eos_token_id: int = 2048
    bos_token_id: int = 2049
    initializer_factor: float = 0.02
    cross_attention_hidden_size: int | None = None

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.num_cross_attention_key_value_heads = self.num_cross_attention_key_value_heads or self.num_key_value_heads
        for name in DECODER_SIZES:
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise InputError(f"The decoder's {name} must be a whole number above zero, not {size!r}.")
        if self.activation_function not in ACT2FN:
            raise InputError(
                f"The decoder's activation_function, {self.activation_function!r}, is not known. Use one that "
                "transformers has, such as 'gelu'."
            )
        for whole, part in [
            ("hidden_size", "num_attention_heads"),
            ("num_attention_heads", "num_key_value_heads"),
            ("num_attention_heads", "num_cross_attention_key_value_heads"),
        ]:
            if getattr(self, whole) % getattr(self, part):
                raise InputError(
                    f"The decoder's {whole} ({getattr(self, whole)}) must be a multiple of its {part} "
                    f"({getattr(self, part)})."
                )
        if self.codebook_weights is not None and len(self.codebook_weights) != self.num_codebooks:
            raise InputError(
                f"codebook_weights has {len(self.codebook_weights)} values, but the model has {self.num_codebooks} "
                "codebooks. Give one weight for each."
            )

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


@dataclass
class ParlerConfig:
    """The settings that we act on, and the file as it came: parler-tts needs keys of it that we do not."""

    decoder: DecoderConfig
    prompt_vocab_size: int
    prompt_cross_attention: bool
    pad_token_id: int
    decoder_start_token_id: int
    stored: dict[str, Any]

    @classmethod
    def from_dict(cls, stored: dict[str, Any], origin: str) -> Self:
        missing = [key for key in ("text_encoder", "audio_encoder", "decoder", "vocab_size") if key not in stored]
        if missing:
            raise InputError(
                f"{origin} is not a Parler-TTS model: its config.json has the type {stored.get('model_type')!r} and "
                f"lacks {', '.join(missing)}. Name a model such as parler-tts/parler-tts-mini-v1."
            )
        for part, supported in [("audio_encoder", ("dac", "dac_on_the_hub")), ("text_encoder", ("t5", "mt5", "umt5"))]:
            kind = stored[part].get("model_type", supported[0])
            if kind not in supported:
                raise InputError(
                    f"The {part} of {origin} is {'EnCodec' if kind == 'encodec' else repr(kind)}, which is not "
                    "supported. Use a model built on DAC and T5, as the published Parler-TTS models are."
                )
        given = {key: value for key, value in stored["decoder"].items() if value is not None}
        decoder = DecoderConfig(**{key.name: given[key.name] for key in fields(DecoderConfig) if key.name in given})
        pad, start = stored.get("pad_token_id"), stored.get("decoder_start_token_id")
        return cls(
            decoder=decoder,
            prompt_vocab_size=stored["vocab_size"],
            prompt_cross_attention=bool(stored.get("prompt_cross_attention")),
            pad_token_id=decoder.pad_token_id if pad is None else pad,
            decoder_start_token_id=decoder.bos_token_id if start is None else start,
            stored=stored,
        )

    @property
    def sampling_rate(self) -> int:
        return self.stored["audio_encoder"].get("sampling_rate", 44_100)

    def to_dict(self) -> dict[str, Any]:
        """`transformers_version` stays as it was loaded, because parler-tts picks the codec's class by it."""
        return self.stored | {
            "decoder": self.stored["decoder"] | asdict(self.decoder),
            "vocab_size": self.prompt_vocab_size,
            "prompt_cross_attention": self.prompt_cross_attention,
            "pad_token_id": self.pad_token_id,
            "decoder_start_token_id": self.decoder_start_token_id,
        }
