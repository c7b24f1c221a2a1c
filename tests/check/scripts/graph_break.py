"""The forward pass calls a logger."""

import logging

import torch

logger = logging.getLogger(__name__)


class Decoder(torch.nn.Linear):
    def forward(self, inputs):
        logger.warning("The cache is switched off in training.")  # at fault
        return super().forward(inputs)


model = Decoder(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
