"""Tiny pipelines of the real classes, with the shapes of the models behind tests/data/upstream-checkpoints."""

import json
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    EulerDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
    SD3Transformer2DModel,
    StableDiffusion3Pipeline,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from PIL import Image
from tokenizers import SentencePieceUnigramTokenizer, Tokenizer
from tokenizers.models import Unigram
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def clip_tokenizer():
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{letter}</w>" for letter in alphabet), "<|startoftext|>", "<|endoftext|>"]
    with tempfile.TemporaryDirectory() as folder:  # the published form, which every release of transformers reads
        Path(folder, "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return CLIPTokenizer.from_pretrained(folder, model_max_length=77)


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters, *string.digits]
    vocabulary = [(piece, -1.0) for piece in pieces]
    if transformers.__version__.startswith("4."):
        unigram = SentencePieceUnigramTokenizer(vocabulary)
        unigram.model = Unigram(vocabulary, unk_id=2)
        return transformers.T5TokenizerFast(tokenizer_object=Tokenizer.from_str(unigram.to_str()), extra_ids=0)
    return T5Tokenizer(vocab=vocabulary, extra_ids=0)


def clip(width, kind=CLIPTextModelWithProjection):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    tokens = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    return kind(CLIPTextConfig(**sizes, **tokens, num_hidden_layers=2, num_attention_heads=4))


def tiny_vae(**changes):
    return AutoencoderKL(
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=8,
        sample_size=32,
        **changes,
    )


def tiny_unet(**changes):
    config = {
        "block_out_channels": (16, 32),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "attention_head_dim": 4,
        "cross_attention_dim": 32,
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "sample_size": 8,
    }
    return UNet2DConditionModel(**config | changes)


def sd_pipeline(seed=0, **unet_changes):
    torch.manual_seed(seed)
    return StableDiffusionPipeline(
        vae=tiny_vae(),
        text_encoder=clip(32, CLIPTextModel),
        tokenizer=clip_tokenizer(),
        unet=tiny_unet(**unet_changes),
        scheduler=DDIMScheduler(**BETAS, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sdxl_pipeline():
    torch.manual_seed(0)
    unet = tiny_unet(
        cross_attention_dim=80,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 48,
    )
    return StableDiffusionXLPipeline(
        vae=tiny_vae(scaling_factor=0.13025),
        text_encoder=clip(32, CLIPTextModel),
        text_encoder_2=clip(48),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=unet,
        scheduler=EulerDiscreteScheduler(**BETAS),
    )


def sd3_pipeline(widths=(32, 48), with_t5=True, text_width=96, **transformer_changes):
    torch.manual_seed(0)
    transformer = SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=4,
        caption_projection_dim=32,
        joint_attention_dim=text_width,
        pooled_projection_dim=sum(widths),
        pos_embed_max_size=48,
        **transformer_changes,
    )
    t5 = T5Config(
        vocab_size=128, d_model=text_width, d_kv=8, d_ff=64, num_layers=1, num_heads=4, feed_forward_proj="gated-gelu"
    )
    return StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=tiny_vae(scaling_factor=1.5305, shift_factor=0.0609, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=clip(widths[0]),
        tokenizer=clip_tokenizer(),
        text_encoder_2=clip(widths[1]),
        tokenizer_2=clip_tokenizer(),
        text_encoder_3=T5EncoderModel(t5).eval() if with_t5 else None,
        tokenizer_3=t5_tokenizer() if with_t5 else None,
    )


def make_overflow_in_fp16(vae):
    """Give a VAE the fault of SDXL's: activations that float32 and bf16 can hold and fp16 cannot."""
    with torch.no_grad():
        for half in (vae.encoder, vae.decoder):
            for parameter in half.mid_block.resnets[-1].conv2.parameters():
                parameter *= 5e5
    return vae


def write_pictures(folder, count=5, sizes=((24, 16), (16, 16), (18, 30)), seed=0):
    """Write smooth random pictures of mixed shapes, and a metadata.jsonl with a caption for each."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8))
        coarse.resize(sizes[number % len(sizes)], Image.Resampling.BICUBIC).save(folder / f"picture-{number}.png")
        rows.append(json.dumps({"file_name": f"picture-{number}.png", "text": f"picture number {number}"}))
    (folder / "metadata.jsonl").write_text("\n".join(rows) + "\n")
    return folder


def write_pairs(folder, **settings):
    """Write those pictures, each with its negative as a hint, and further columns that tell which row it is."""
    rows = [json.loads(line) for line in (write_pictures(folder, **settings) / "metadata.jsonl").open()]
    (folder / "hints").mkdir()
    for number, row in enumerate(rows):
        Image.fromarray(255 - np.array(Image.open(folder / row["file_name"]))).save(folder / "hints" / row["file_name"])
        row |= {"conditioning_image": f"hints/{row['file_name']}", "weight": 1 + number / 4, "label": number % 3}
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder
