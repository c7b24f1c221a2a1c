"""New words for a text encoder, each with an embedding that is trained while the table stays frozen."""

from typing import Any

import torch

from steadytrain.core.errors import InputError


def add_learned_token(tokenizer: Any, table: torch.nn.Embedding, token: str, like: str) -> torch.nn.Parameter:
    """Return the token's vector, which starts as the mean of those of the words in `like`."""
    words = tokenizer(like, add_special_tokens=False).input_ids
    if not words or token in tokenizer.get_vocab() or not tokenizer.add_tokens([token]):
        raise InputError(f"Cannot add the token {token!r}: it must be new to the tokenizer, and start like some word.")
    number, places = tokenizer.convert_tokens_to_ids(token), list[torch.Tensor]()
    vector = torch.nn.Parameter(table(torch.tensor(words, device=table.weight.device)).detach().float().mean(dim=0))

    def hide(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        places[:] = [inputs[0] == number]
        return inputs[0].masked_fill(places[0], 0)  # the table has no such row

    def insert(_: torch.nn.Module, inputs: object, embeddings: torch.Tensor) -> torch.Tensor:
        return torch.where(places[0].unsqueeze(-1), vector.to(embeddings.dtype), embeddings)

    table.register_forward_pre_hook(hide)
    table.register_forward_hook(insert)
    return vector
