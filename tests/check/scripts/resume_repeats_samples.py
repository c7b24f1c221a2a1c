"""A resumed run goes on with the right step, but from the epoch's first batch."""

import argparse

import torch
from accelerate import Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("--resume_from_checkpoint")
checkpoint = parser.parse_args().resume_from_checkpoint
accelerator = Accelerator()
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
step = int(checkpoint.rpartition("-")[2]) if checkpoint else 0
if checkpoint:
    accelerator.load_state(checkpoint)  # at fault
for _ in range(step // len(loader), 3):
    for batch in loader:
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % 4 == 0:
            accelerator.save_state(f"out/checkpoint-{step}")
