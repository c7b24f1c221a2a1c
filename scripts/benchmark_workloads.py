"""Write a model with random weights and real shapes, and data for it: `benchmark_workloads.py NAME SIZE FOLDER`.

At the size "quarter", SD3 and Parler keep their widths and a quarter of their layers, and SD3's VAE has half its width,
so that every part does about a quarter of its arithmetic. SD 1.5 is whole at any size but "toy". At the size
"tenth", which is meant for FLUX.1, models keep a tenth of their layers. FLUX.1 is stored in bf16, as it is published.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import pyarrow
import torch
import transformers
from PIL import Image
from safetensors.torch import load, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import ByteLevel

from steadytrain.parler import ParlerTTS

PICTURES = 4
PHONE_PHOTO = (4032, 3024)
CLIP_SECONDS = (3.0, 3.3, 3.7, 4.0)  # close together, as in a batch that was grouped by length
VARIED_CLIP_SECONDS = np.linspace(2, 15, 96).tolist()  # nearly every batch of them has a shape of its own
DESCRIPTION_TOKENS = 40
PROMPT_TOKENS_A_SECOND = 4
T5_VOCABULARY = 32_128


class Scale:
    def __init__(self, size: str) -> None:
        self.is_toy, self._share = size == "toy", {"tenth": 0.1, "quarter": 0.25}.get(size, 1)

    def depth(self, real: int) -> int:
        return 2 if self.is_toy else round(real * self._share)

    def width(self, real: int) -> int:
        return real // 32 if self.is_toy else real


def write_sd(folder: Path, size: str) -> None:
    scale = Scale("toy" if size == "toy" else "full")
    unet = diffusers.UNet2DConditionModel(
        sample_size=64,
        block_out_channels=(32,) * 4 if scale.is_toy else (320, 640, 1280, 1280),
        cross_attention_dim=scale.width(768),
    )
    diffusers.StableDiffusionPipeline(
        unet=unet,
        vae=random_vae(32 if scale.is_toy else 128),
        text_encoder=transformers.CLIPTextModel(clip_config(scale, width=768, depth=12, heads=12)),
        tokenizer=clip_tokenizer(folder / "model" / "tokenizer"),
        scheduler=diffusers.DDIMScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder / "model")
    write_photos(folder)
    write_photos(folder, "phone_photos", size=PHONE_PHOTO)

    # sd-scripts needs CLIP's tensors under their published names, its tokenizer under its name on the Hub, and each
    # caption beside its picture.
    clip = folder / "model" / "text_encoder" / "model.safetensors"
    tensors = load(clip.read_bytes())
    save_file(
        {f"text_model.{name.removeprefix('text_model.')}": tensors[name] for name in tensors}, clip, {"format": "pt"}
    )
    clip_tokenizer(folder / "tokenizers" / "openai_clip-vit-large-patch14")
    write_photos(folder / "subsets", "1_photos", captions_beside=True)


def write_sd3(folder: Path, size: str) -> None:
    scale = Scale(size)
    transformer = diffusers.SD3Transformer2DModel(
        num_layers=scale.depth(24),
        num_attention_heads=24,
        attention_head_dim=scale.width(64),
        caption_projection_dim=scale.width(1536),
        joint_attention_dim=scale.width(4096),
        pooled_projection_dim=scale.width(2048),
        pos_embed_max_size=192,
    )
    latents = {"latent_channels": 16, "scaling_factor": 1.5305, "shift_factor": 0.0609}
    vae_width = {"toy": 32, "tenth": 32, "quarter": 64, "full": 128}[size]
    diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        vae=random_vae(vae_width, **latents, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=transformers.CLIPTextModelWithProjection(clip_config(scale, width=768, depth=12, heads=12)),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip_config(scale, width=1280, depth=32, heads=20)),
        text_encoder_3=random_t5(scale, width=4096, inner_width=10_240),
        tokenizer=clip_tokenizer(folder / "model" / "tokenizer"),
        tokenizer_2=clip_tokenizer(folder / "model" / "tokenizer_2"),
        tokenizer_3=t5_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    ).save_pretrained(folder / "model")
    write_photos(folder)


def write_flux(folder: Path, size: str) -> None:
    scale = Scale(size)
    torch.set_default_dtype(torch.bfloat16)
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=scale.depth(19),
        num_single_layers=scale.depth(38),
        num_attention_heads=1 if scale.is_toy else 24,
        joint_attention_dim=scale.width(4096),
        pooled_projection_dim=scale.width(768),
        guidance_embeds=True,
    )
    latents = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    diffusers.FluxPipeline(
        transformer=transformer,
        vae=random_vae(32 if scale.is_toy else 128, **latents, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=transformers.CLIPTextModel(clip_config(scale, width=768, depth=12, heads=12)),
        text_encoder_2=random_t5(scale, width=4096, inner_width=10_240),
        tokenizer=clip_tokenizer(folder / "model" / "tokenizer"),
        tokenizer_2=t5_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    ).save_pretrained(folder / "model")
    write_photos(folder)


def write_parler(folder: Path, size: str) -> None:
    scale = Scale(size)
    codec = transformers.DacConfig(
        encoder_hidden_size=scale.width(64), decoder_hidden_size=scale.width(1536), sampling_rate=44_100
    )
    with tempfile.TemporaryDirectory(dir=folder) as parts:
        t5_folder, codec_folder = Path(parts, "t5"), Path(parts, "codec")
        transformers.DacModel(codec).save_pretrained(codec_folder)
        random_t5(scale, width=1024, inner_width=2816).save_pretrained(t5_folder)
        # The clips come as tokens, so the tokenizer only has to pad.
        Tokenizer(WordLevel({"<pad>": 0, "<unk>": 1}, "<unk>")).save(str(t5_folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
        (t5_folder / "tokenizer_config.json").write_text(json.dumps(settings))
        sizes = {"hidden_size": scale.width(1024), "ffn_dim": scale.width(4096), "num_hidden_layers": scale.depth(24)}
        model = ParlerTTS.from_parts(t5_folder, codec_folder, **sizes)  # type: ignore[arg-type]
        model.save_pretrained(folder / "model")
    for name, lengths in (("clips", CLIP_SECONDS), ("varied_clips", VARIED_CLIP_SECONDS)):
        write_clips(folder / name, pyarrow.Table.from_pylist([random_clip(model, length) for length in lengths]))


def write_clips(folder: Path, clips: pyarrow.Table) -> None:
    """Write a saved data set without a description of its columns, which parler-tts's older `datasets` would refuse."""
    split, name = folder / "train", "data-00000-of-00001.arrow"
    split.mkdir(parents=True)
    with pyarrow.ipc.new_stream(str(split / name), clips.schema) as writer:
        writer.write_table(clips)
    state = {"_data_files": [{"filename": name}], "_fingerprint": "clips", "_format_kwargs": {}}
    unset = dict.fromkeys(["_split", "_output_all_columns", "_format_type", "_format_columns"])
    (split / "state.json").write_text(json.dumps(state | unset))
    (split / "dataset_info.json").write_text("{}")
    (folder / "dataset_dict.json").write_text(json.dumps({"splits": ["train"]}))


def random_clip(model: ParlerTTS, seconds: float) -> dict[str, Any]:
    """Return a row as parler-tts's `--save_to_disk` has it. Both trainers read that, so neither runs the codec."""
    decoder, samples = model.config.decoder, round(seconds * model.sampling_rate)
    codes = torch.randint(model.codec.codebook_size, (decoder.num_codebooks, model.codec.frames_in(samples)))
    return {
        "input_ids": torch.randint(2, T5_VOCABULARY, (DESCRIPTION_TOKENS,)).tolist(),
        "prompt_input_ids": torch.randint(2, T5_VOCABULARY, (round(PROMPT_TOKENS_A_SECOND * seconds),)).tolist(),
        "labels": [
            [decoder.bos_token_id] * delay + row + [decoder.eos_token_id] * (len(codes) - delay)
            for delay, row in enumerate(codes.tolist())
        ],
        "target_length": samples,
    }


def random_vae(width: int, **settings: Any) -> Any:
    return diffusers.AutoencoderKL(
        block_out_channels=(width, 2 * width, 4 * width, 4 * width),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        sample_size=512,
        **settings,
    )


def random_t5(scale: Scale, width: int, inner_width: int) -> Any:
    config = transformers.T5Config(
        vocab_size=T5_VOCABULARY,
        d_model=scale.width(width),
        d_ff=scale.width(inner_width),
        d_kv=scale.width(64),
        num_heads=width // 64,
        num_layers=scale.depth(24),
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5EncoderModel(config)


def t5_tokenizer() -> Any:
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *"abcdefghijklmnopqrstuvwxyz0123456789"]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def clip_config(scale: Scale, width: int, depth: int, heads: int) -> Any:
    return transformers.CLIPTextConfig(
        hidden_size=scale.width(width),
        projection_dim=scale.width(width),
        intermediate_size=4 * scale.width(width),
        num_hidden_layers=scale.depth(depth),
        num_attention_heads=heads,
        bos_token_id=512,
        eos_token_id=513,
    )


def clip_tokenizer(folder: Path) -> Any:
    """Write a tokenizer of single bytes, in the files that every release of transformers reads, and return it."""
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{letter}</w>" for letter in alphabet), "<|startoftext|>", "<|endoftext|>"]
    folder.mkdir(parents=True)
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 77}))
    return transformers.CLIPTokenizer.from_pretrained(folder)


def write_photos(
    parent: Path, name: str = "photos", captions_beside: bool = False, size: tuple[int, int] = (1024, 768)
) -> None:
    folder, rng, rows = parent / name, np.random.default_rng(0), []
    folder.mkdir(parents=True)
    for number in range(PICTURES):
        path, caption = folder / f"{number}.jpg", f"a photo of thing number {number}"
        Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype=np.uint8)).resize(size).save(path)
        rows.append(json.dumps({"file_name": path.name, "text": caption}) + "\n")
        if captions_beside:
            path.with_suffix(".caption").write_text(caption)
    if not captions_beside:
        (folder / "metadata.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    workload, chosen_size, destination = sys.argv[1:]
    torch.manual_seed(0)
    writers = {"sd": write_sd, "sd3": write_sd3, "flux": write_flux, "parler": write_parler}
    writers[workload](Path(destination), chosen_size)
