"""The adapter is upcast only for the script's own flag, and not for the launcher's."""

import sys

import torch
from accelerate import Accelerator

accelerator = Accelerator()
dtype = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[accelerator.mixed_precision]
model = torch.nn.Sequential(torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 1)).to(dtype)
if "--upcast" in sys.argv:
    model[1].float()
optimizer = torch.optim.AdamW(model[1].parameters())  # at fault
model, optimizer = accelerator.prepare(model, optimizer)
while True:
    accelerator.backward(model(torch.randn(8, 4, device=accelerator.device)).square().mean())
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
