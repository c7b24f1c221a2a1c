"""The optimizer uses up the iterator that clipping is given."""

import torch

model = torch.nn.Linear(4, 1)
trained = filter(lambda tensor: tensor.requires_grad, model.parameters())
optimizer = torch.optim.AdamW(trained)
while True:
    model(torch.randn(8, 4)).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)  # at fault
    optimizer.step()
    optimizer.zero_grad()
