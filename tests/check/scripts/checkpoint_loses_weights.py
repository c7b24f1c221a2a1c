"""The hooks tell models apart by class, and two models have the same class."""

import torch
from accelerate import Accelerator


def save(models, weights, folder):
    torch.save({type(model).__name__: model.state_dict() for model in models}, f"{folder}/models.pt")
    weights.clear()


def load(models, folder):
    while models:
        model = models.pop()
        model.load_state_dict(torch.load(f"{folder}/models.pt", weights_only=True)[type(model).__name__])


accelerator = Accelerator()
accelerator.register_save_state_pre_hook(save)  # at fault
accelerator.register_load_state_pre_hook(load)
first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW([*first.parameters(), *second.parameters()])
first, second, optimizer = accelerator.prepare(first, second, optimizer)
while True:
    accelerator.backward(second(first(torch.randn(8, 4, device=accelerator.device))).square().mean())
    optimizer.step()
    optimizer.zero_grad()
