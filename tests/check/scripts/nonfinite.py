"""The frozen encoder's activations are too large for fp16."""

import torch
from accelerate import Accelerator

accelerator = Accelerator()
dtype = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[accelerator.mixed_precision]
encoder = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
for layer in encoder[:2]:
    torch.nn.init.normal_(layer.weight, std=1000)
encoder.requires_grad_(False).to(accelerator.device, dtype)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
while True:
    latents = encoder(torch.randn(8, 4).to(accelerator.device, dtype))  # at fault
    accelerator.backward(model(latents).square().mean())
    optimizer.step()
    optimizer.zero_grad()
