"""Train the demo's base model: a tiny Stable Diffusion that has seen every Fashion-MNIST class except trousers.

    sudo apt install dataset-fashion-mnist
    python scripts/make_demo_model.py

It takes about 15 minutes on one core and rewrites the model and the photographs that ship with the demo.
"""

import argparse
import gzip
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from PIL import Image
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.trainers import BpeTrainer
from tqdm.auto import trange
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from steadytrain.commands.demo.shipped import DEMO_ASSETS

# In the order of Fashion-MNIST's labels.
CLASS_NAMES = ["a t-shirt", "trousers", "a pullover", "a dress", "a coat"]
CLASS_NAMES += ["a sandal", "a shirt", "a sneaker", "a bag", "an ankle boot"]
CLASS_CAPTIONS = [f"a photo of {name}" for name in CLASS_NAMES]
LEFT_OUT_LABEL = CLASS_NAMES.index("trousers")
TEXT_WIDTH = 32


def read_fashion_mnist(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return 8-bit grey images, padded from 28 to 32 pixels with their black background, and their labels."""

    def read_idx(name: str, header_bytes: int) -> torch.Tensor:
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    images = read_idx("images-idx3", header_bytes=16).view(-1, 28, 28)
    return F.pad(images, (2, 2, 2, 2)), read_idx("labels-idx1", header_bytes=8).long()


def grey_to_vae_input(images: torch.Tensor) -> torch.Tensor:
    return (images / 127.5 - 1)[:, None].expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def export_photographs(images: torch.Tensor, folder: Path) -> None:
    """Write an image folder with captions, in the form that the trainers read."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metadata.jsonl").open("w") as metadata:
        for index, image in enumerate(images):
            name = f"{index:02}.png"
            Image.fromarray(image.numpy()).save(folder / name, optimize=True)
            print(json.dumps({"file_name": name, "text": CLASS_CAPTIONS[LEFT_OUT_LABEL]}), file=metadata)


def train_tokenizer() -> CLIPTokenizer:
    """Learn a vocabulary in which each class word, the left-out one too, is one token and any text can be spelt."""
    backend = CLIPTokenizer().backend_tokenizer
    backend.train_from_iterator(CLASS_CAPTIONS, BpeTrainer(end_of_word_suffix="</w>", show_progress=False))
    merges = [tuple(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *dict.fromkeys(map("".join, merges))]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=merges, model_max_length=12)


def optimizer_steps(model: torch.nn.Module, steps: int, learning_rate: float, title: str) -> Iterator[int]:
    """Yield once a step, and update the model from the gradients that the caller left.

    The learning rate decays to zero, which smooths the last weights as an EMA would.
    """
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.99), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=100, num_training_steps=steps)
    for step in trange(steps, desc=title):
        yield step
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def train_vae(images: torch.Tensor, steps: int) -> AutoencoderKL:
    """Train an autoencoder from 32x32 pixels to 8x8x4 latents."""
    vae = AutoencoderKL(
        sample_size=32,
        block_out_channels=(16, 32, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        mid_block_add_attention=False,
    ).to(memory_format=torch.channels_last)
    # Start with a narrow posterior. From a wide one, the decoder learns to ignore some channels, which stay pure noise.
    torch.nn.init.constant_(vae.quant_conv.bias[vae.config.latent_channels :], -8.0)
    for _ in optimizer_steps(vae, steps, learning_rate=2e-3, title="VAE"):
        pixels = grey_to_vae_input(images[torch.randint(len(images), (12,))])
        posterior = vae.encode(pixels).latent_dist
        # An absolute error keeps edges sharper and the background blacker than a squared one.
        loss = F.l1_loss(vae.decode(posterior.sample()).sample, pixels) + 1e-6 * posterior.kl().mean()
        loss.backward()
    return vae.eval()


@torch.no_grad()
def encode_to_unit_scale(vae: AutoencoderKL, images: torch.Tensor) -> torch.Tensor:
    """Encode every image once, and record in the VAE the factor that gives the latents unit variance."""
    latents = torch.cat([vae.encode(grey_to_vae_input(chunk)).latent_dist.sample() for chunk in images.split(32)])
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    return latents * vae.config.scaling_factor


def untrained_pipeline(vae: AutoencoderKL) -> StableDiffusionPipeline:
    tokenizer = train_tokenizer()
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    # Every block has attention, because a LoRA changes nothing else.
    unet = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
        norm_num_groups=8,
        use_linear_projection=True,
    ).to(memory_format=torch.channels_last)
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",  # a small model draws whole shapes much sooner than by predicting noise
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,
    )
    return StableDiffusionPipeline(
        vae=vae,
        text_encoder=CLIPTextModel(text_config),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def train_denoiser(
    pipeline: StableDiffusionPipeline, latents: torch.Tensor, labels: torch.Tensor, steps: int, snapshot_dir: Path
) -> None:
    """Train the UNet and the text encoder together."""
    unet, text_encoder, scheduler = pipeline.unet, pipeline.text_encoder, pipeline.scheduler
    token_ids = pipeline.tokenizer([*CLASS_CAPTIONS, ""], padding="max_length", return_tensors="pt").input_ids
    empty_caption, batch_size = len(CLASS_CAPTIONS), 32

    for step in optimizer_steps(torch.nn.ModuleList([unet, text_encoder]), steps, learning_rate=2e-3, title="UNet"):
        chosen = torch.randint(len(latents), (batch_size,))
        # Classifier-free guidance needs a model that has also learnt to draw without a caption.
        captions = labels[chosen].masked_fill(torch.rand(batch_size) < 0.1, empty_caption)
        text = text_encoder(token_ids).last_hidden_state[captions]
        clean = latents[chosen]
        noise, timesteps = torch.randn_like(clean), torch.randint(len(scheduler), (batch_size,))
        prediction = unet(scheduler.add_noise(clean, noise, timesteps), timesteps, text).sample
        F.mse_loss(prediction, scheduler.get_velocity(clean, noise, timesteps)).backward()
        if step % 500 == 0:
            save_plain_pipeline(pipeline, snapshot_dir)


def save_plain_pipeline(pipeline: StableDiffusionPipeline, folder: Path) -> None:
    """Save in the ordinary memory layout, since safetensors refuses the faster channels-last one."""
    models = torch.nn.ModuleList([pipeline.vae, pipeline.unet])
    models.to(memory_format=torch.contiguous_format)
    pipeline.save_pretrained(folder)
    models.to(memory_format=torch.channels_last)
    save_for_transformers_4(pipeline, folder)


def save_for_transformers_4(pipeline: StableDiffusionPipeline, folder: Path) -> None:
    """Store the text side as published models do, since transformers 4 cannot read what transformers 5 writes."""
    pipeline.tokenizer.backend_tokenizer.model.save(str(folder / "tokenizer"))
    tensors = pipeline.text_encoder.state_dict()
    named = {"text_model." + name.removeprefix("text_model."): tensor.clone() for name, tensor in tensors.items()}
    save_file(named, folder / "text_encoder" / "model.safetensors", {"format": "pt"})


def make_demo_model() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fashion_mnist_dir", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output_dir", type=Path, default=DEMO_ASSETS)
    parser.add_argument("--vae_steps", type=int, default=3000)
    parser.add_argument("--unet_steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)

    test_images, test_labels = read_fashion_mnist(options.fashion_mnist_dir, "t10k")
    images, labels = read_fashion_mnist(options.fashion_mnist_dir, "train")
    export_photographs(images[labels == LEFT_OUT_LABEL][:48], options.output_dir / "train")
    export_photographs(test_images[test_labels == LEFT_OUT_LABEL][:16], options.output_dir / "held_out")

    known = labels != LEFT_OUT_LABEL
    images, labels = images[known], labels[known]
    vae = train_vae(images, options.vae_steps)
    latents = encode_to_unit_scale(vae, images)
    pipeline = untrained_pipeline(vae)
    model_dir = options.output_dir / "base_model"
    train_denoiser(pipeline, latents, labels, options.unet_steps, snapshot_dir=model_dir)
    # Half the size in the wheel. diffusers loads these two as float32 again; transformers would keep float16.
    pipeline.vae.half()
    pipeline.unet.half()
    save_plain_pipeline(pipeline, model_dir)


if __name__ == "__main__":
    make_demo_model()
