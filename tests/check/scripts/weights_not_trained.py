"""The attention's output for the first stream is thrown away, so that stream's queries have a gradient of zero."""

import torch

model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, bias=False) for name in ("text_query", "image_query")})
optimizer = torch.optim.AdamW(model.parameters())  # at fault
while True:
    text, image = torch.randn(2, 8, 3, 4)
    queries = torch.cat([model["text_query"](text), model["image_query"](image)], dim=1)
    both = torch.cat([text, image], dim=1)
    torch.nn.functional.scaled_dot_product_attention(queries, both, both)[:, 3:].square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
