"""From a batch on the CPU to the model's arguments, with a frozen text encoder's work done only once."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from steadytrain.core.errors import CallOrderError
from steadytrain.core.models.transfer import to_device
from steadytrain.parler.data.dataset import SpeechBatch, SpeechSamples
from steadytrain.parler.modeling.model import ParlerTTS, encode_description

DESCRIPTION_CACHE_BYTES = 2**30


class FrozenDescriptions:
    """A frozen T5, without dropout, whose outputs are kept if those of all descriptions fit in memory.

    Each is then encoded alone, so that its value does not depend on when, or beside which others, it first came up.
    """

    def __init__(self, encoder: nn.Module, descriptions: Iterable[tuple[int, ...]], device: torch.device) -> None:
        self.encoder, self.device = encoder.eval().requires_grad_(False).to(device), device
        self.states: dict[tuple[int, ...], Tensor] = {}
        self.distinct: set[tuple[int, ...]] = set()
        self.width: int = encoder.config.d_model  # type: ignore[assignment, union-attr]
        room = DESCRIPTION_CACHE_BYTES // (4 * self.width)
        for tokens in descriptions:
            if tokens not in self.distinct:
                self.distinct.add(tokens)
                if (room := room - len(tokens)) < 0:
                    self.distinct.clear()
                    break

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        if not self.distinct:
            return encode_description(self.encoder, input_ids.to(self.device), attention_mask.to(self.device))
        batch = torch.zeros(*input_ids.shape, self.width, pin_memory=self.device.type == "cuda")
        for row, ids, mask in zip(batch, input_ids, attention_mask.bool(), strict=True):
            tokens = tuple(ids[mask].tolist())
            row[mask] = self.states[tokens] if tokens in self.states else self.encode_alone(tokens)
        return to_device(batch, self.device)

    def encode_alone(self, tokens: tuple[int, ...]) -> Tensor:
        states = encode_description(self.encoder, torch.tensor([tokens], device=self.device), None)[0].cpu()
        if states.isfinite().all():  # others are computed again, so that the search for their cause can watch
            self.states[tokens] = states
        if len(self.states) == len(self.distinct):
            self.encoder.to("meta")  # its work is done, and its memory is of more use to the decoder
        return states


class SpeechInputs:
    """Call it with a batch. With `freeze`, it takes the text encoder out of the model and stands in for it."""

    def __init__(self, model: ParlerTTS, splits: Iterable[SpeechSamples], freeze: bool, device: torch.device) -> None:
        splits = list(splits)
        if any(samples.options.dry_run for samples in splits):
            raise CallOrderError("This script would train in spite of --dry_run. Let it return after `run.plan`.")
        self.device = device
        self.descriptions: FrozenDescriptions | None = None
        if freeze:
            tokens = itertools.chain.from_iterable(samples.description_tokens() for samples in splits)
            self.descriptions = FrozenDescriptions(model.text_encoder, tokens, device)
            del model.text_encoder

    def __call__(self, batch: SpeechBatch) -> dict[str, Tensor]:
        inputs = {name: to_device(tensor, self.device) for name, tensor in batch._asdict().items()}
        if self.descriptions is not None:
            inputs["description_states"] = self.descriptions(batch.input_ids, batch.attention_mask)
        for tensor in inputs.values():
            # Told now that sizes vary, the compiler builds one graph, and not another for each size that changes.
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
        return inputs
