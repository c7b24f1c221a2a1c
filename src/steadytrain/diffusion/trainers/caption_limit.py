"""How long a caption may be for a family, found from a tokenizer alone."""

from steadytrain.diffusion.data.captions import CaptionLimit
from steadytrain.diffusion.encoders.chunks import clip_token_limit
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.options import DenoisingModelOptions


def caption_limit(model: Family) -> CaptionLimit | None:
    """Go by the encoder that reads furthest: T5 or a language model if there is one, and otherwise CLIP."""
    pipeline, options = model.pipeline, model.options
    large = [role for role in model.text_encoder_roles if role not in model.clip_roles and pipeline.has(role)]
    if not (hasattr(options, "max_sequence_length") if large else model.clip_roles):
        return None
    role = (large or model.clip_roles)[0]
    tokenizer = pipeline.tokenizer(role.replace("text_encoder", "tokenizer"))

    def count_tokens(texts: list[str]) -> list[int]:
        return [len(row) for row in tokenizer(texts, add_special_tokens=False, verbose=False).input_ids]

    if large:
        tokens = next(encoder.caption_tokens for encoder in model.text_encoders() if encoder.role == role)
        return CaptionLimit(tokens, "a higher --max_sequence_length reads more", count_tokens)
    positions = min(tokenizer.model_max_length, pipeline.config(role).get("max_position_embeddings", 77))
    lengths = (options.max_token_length, 225) if isinstance(options, DenoisingModelOptions) else (None, None)
    tokens, most = (clip_token_limit(positions, asked) for asked in lengths)
    return CaptionLimit(tokens, f"--max_token_length 225 reads {most}" if tokens < most else "", count_tokens)
