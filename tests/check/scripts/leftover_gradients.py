"""The discriminator's gradients are cleared only after its step, so it also gets those of the generator's loss."""

import torch

generator, discriminator = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
optimizers = [torch.optim.AdamW(model.parameters()) for model in (generator, discriminator)]
while True:
    fake = generator(torch.randn(8, 4))
    (discriminator(fake) - 1).square().mean().backward()  # at fault
    optimizers[0].step()
    optimizers[0].zero_grad()
    (discriminator(fake.detach()).square() + (discriminator(torch.ones(8, 4)) - 1).square()).mean().backward()
    optimizers[1].step()
    optimizers[1].zero_grad()
