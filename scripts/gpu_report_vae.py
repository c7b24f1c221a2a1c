"""Give SD's VAE the batch of the SIGSEGV report at once, and say what comes of it: `gpu_report_vae.py DEVICE SIZE`.

This may crash, so it has a process of its own and prints as it goes.
"""

import sys

import torch
from benchmark_workloads import random_vae

from steadytrain.diffusion.encoders.vae import encode_in_chunks, largest_activation

REPORTED_IMAGES = 176


@torch.no_grad()
def main(device: str, size: str) -> None:
    width, side = (32, 8) if size == "toy" else (128, 512)
    torch.manual_seed(0)
    vae = random_vae(width).to(device, torch.float16)
    pixels = torch.rand(REPORTED_IMAGES, 3, side, side, device=device, dtype=torch.float16) * 2 - 1
    expected = torch.cat([encode_in_chunks(vae, some, torch.float16) for some in pixels.split(8)]).cpu()
    elements = REPORTED_IMAGES * largest_activation(vae, side, side)
    print(
        f"{REPORTED_IMAGES} images of {side} px in fp16, with an activation of {elements / 2**31:.2g} x 2^31 elements."
    )
    print("They encode in chunks. Now they go in at once.", flush=True)
    try:
        found = vae.encode(pixels).latent_dist.parameters.float().cpu()
    except RuntimeError as error:
        print(f"That raised {type(error).__name__}: {str(error).splitlines()[0]}")
    else:
        errors = (found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        print(f"That did not crash. The worst image's latents differ from the chunked ones by {errors.max():.2%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
