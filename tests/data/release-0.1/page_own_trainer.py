import torch
from accelerate import Accelerator
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig

from steadytrain.core.guards import find_first_nonfinite
from steadytrain.core.precision import keep_trainable_in_float32
from steadytrain.core.role_hooks import checkpoint_by_role
from steadytrain.diffusion.safe_vae import encode_safely

accelerator = Accelerator(mixed_precision="bf16")
scheduler = DDPMScheduler.from_pretrained(model, subfolder="scheduler")
vae = AutoencoderKL.from_pretrained(model, subfolder="vae").to(accelerator.device, torch.float16).requires_grad_(False)
unet = UNet2DConditionModel.from_pretrained(model, subfolder="unet", dtype=torch.bfloat16)
unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v"]))

keep_trainable_in_float32(unet)  # 1: after adding adapters, before the optimizer
optimizer = torch.optim.AdamW([p for p in unet.parameters() if p.requires_grad])
unet, optimizer = accelerator.prepare(unet, optimizer)
checkpoint_by_role(accelerator, {"unet": unet})  # 2: for save_state and load_state


def train_step(pixels, text):
    latents = encode_safely(vae, pixels).sample() * vae.config.scaling_factor  # 3: for vae.encode(...).latent_dist
    noise = torch.randn_like(latents)
    timesteps = torch.randint(1000, (len(latents),), device=latents.device)
    noisy = scheduler.add_noise(latents, noise, timesteps)
    loss = (unet(noisy, timesteps, text).sample - noise).square().mean()
    if not loss.isfinite():
        where = find_first_nonfinite({"unet": unet}, lambda: unet(noisy, timesteps, text))  # 4: the same inputs again
        raise FloatingPointError(f"The first non-finite value is in {where}")
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()


train_step(pixels, text)
accelerator.save_state("checkpoint-1")
