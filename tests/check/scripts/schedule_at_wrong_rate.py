"""The schedule's length is multiplied by the accumulation, though it advances once in each optimizer step."""

import torch

max_steps, accumulation = 1000, 4
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max_steps * accumulation)  # at fault
for _ in range(max_steps):
    for _ in range(accumulation):
        model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
