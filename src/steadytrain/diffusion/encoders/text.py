"""One text encoder with its tokenizer: cached while it is frozen, live while it is trained."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from steadytrain.core.console import say, with_progress
from steadytrain.core.data.cache import cache_key
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.models.precision import autocast_to
from steadytrain.core.models.recompute import recompute_activations
from steadytrain.core.models.transfer import to_device
from steadytrain.core.randomness import global_random_state, preserved_randomness
from steadytrain.core.stages import stage
from steadytrain.diffusion.encoders.blockwise import EncoderByBlocks
from steadytrain.diffusion.encoders.identity import TEXT_OPTIONS, encoder_key
from steadytrain.diffusion.encoders.tokens import add_learned_token
from steadytrain.diffusion.options import ImageOptions
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from steadytrain.diffusion.pretrained.placement import LazyModel

Encoded = tuple[torch.Tensor, ...]
# Texts that were not encoded ahead, and for each of which a large encoder is read anew before it is rather kept.
MOST_STRAY_TEXTS = 8


def final_states(model: Any, tokens: torch.Tensor) -> Encoded:
    return (model(tokens)[0],)


def penultimate_states_and_pooled(model: Any, tokens: torch.Tensor) -> Encoded:
    output = model(tokens, output_hidden_states=True)
    return output.hidden_states[-2], output[0]


def penultimate_states(model: Any, tokens: torch.Tensor) -> Encoded:
    return penultimate_states_and_pooled(model, tokens)[:1]


def _as_tuple(encoded: Encoded | torch.Tensor) -> Encoded:
    return (encoded,) if isinstance(encoded, torch.Tensor) else tuple(encoded)


def _rows_of(encoded: Encoded) -> Iterator[Encoded]:
    return zip(*(part.split(1) for part in encoded), strict=True)


class CachedTextEncoder:
    """Maps texts to the tensors that `read` takes from the model."""

    def __init__(
        self,
        runtime: Runtime,
        pipeline: PretrainedPipeline,
        role: str,
        read: Callable[[Any, torch.Tensor], Encoded],
        length: int | None = None,
    ) -> None:
        self.role, self._runtime, self._read = role, runtime, read
        tokenizer_role = role.replace("text_encoder", "tokenizer")
        self._tokenizer = pipeline.tokenizer(tokenizer_role)
        self._length = length or min(
            self._tokenizer.model_max_length, pipeline.config(role).get("max_position_embeddings", 77)
        )
        self._model = LazyModel(runtime, pipeline, role, runtime.dtype, self._trimmed)
        self._cache = pipeline.cache
        self._pipeline, self._files = pipeline, (role, tokenizer_role)
        self._is_trained = self._is_random = False

    @property
    def tokenizer(self) -> Any:
        """The script may change it, so from now on nothing is cached."""
        self._cache = None
        return self._tokenizer

    @cached_property
    def _identity(self) -> str:
        return encoder_key(self._runtime, self._pipeline, self._files, TEXT_OPTIONS)

    @property
    def caption_tokens(self) -> int:
        """Count the tokens that are left for a caption, beside those that are put around it."""
        return self._length - self._tokenizer.num_special_tokens_to_add()

    def require_files(self) -> None:
        self._pipeline.identity(*self._files)

    def add_token(self, token: str, like: str) -> torch.nn.Parameter:
        """Teach the tokenizer a new word, and return its embedding, for `weights.add`."""
        return add_learned_token(self._tokenizer, self.for_training().get_input_embeddings(), token, like)

    def for_training(self, gradient_checkpointing: bool = False) -> Any:
        """Return the model, to be adapted. From now on every text goes through it."""
        self._encode([""])  # transformers sets up its hooks in the first call, in a way that cannot be compiled
        self._is_trained, self._cache = True, None
        model = self._model.get()
        if gradient_checkpointing:
            recompute_activations(model)
            # transformers 5 then asks for gradients of the embeddings, which only the reentrant kind needs.
            with contextlib.suppress(AttributeError):
                model.disable_input_require_grads()
        return model

    def __call__(self, texts: Sequence[str]) -> Encoded:
        """Take what the cache has, and encode the rest as one batch."""
        cache, runtime = self._cache, self._runtime
        if self._is_trained or self._is_random or (cache is None and not runtime.deterministic):
            return self._encode(texts)
        distinct = dict.fromkeys(texts)
        known = {text: found for text in distinct if cache and (found := cache.get(self._key(text)))}
        new = [text for text in distinct if text not in known]
        for some in [[text] for text in new] if runtime.deterministic else filter(None, [new]):
            encoded = self._encode_missing(some)
            known.update(zip(some, _rows_of(encoded), strict=True))
            self._store(some, encoded)
        columns = zip(*(known[text] for text in texts), strict=True)
        return tuple(torch.cat([to_device(row, runtime.device) for row in rows]) for rows in columns)

    @preserved_randomness()
    def encode_ahead(self, texts: Sequence[str]) -> None:
        """Fill the cache and leave memory. Should an entry vanish later, the model is loaded again."""
        if (cache := self._cache) is None:
            return
        ranks, texts = self._runtime.ranks, sorted(set(texts))
        # The second round finds nothing to do, unless the ranks are on machines with separate caches.
        for share in (texts[ranks.index :: ranks.count], texts):
            with ranks.together():
                new = [text for text in share if not cache.is_full and self._key(text) not in cache]
                for text, encoded in with_progress(
                    self._encode_each(new), f"Encoding captions ({self.role})", len(new)
                ):
                    self._store([text], encoded)
                    if cache.is_full or self._is_random:
                        break
        if not cache.is_full and not self._is_random:
            self._model.release()

    def _trimmed(self, model: Any) -> Any:
        """Return as much of the model as is read."""
        return model

    def _encode_missing(self, texts: Sequence[str]) -> Encoded:
        return self._encode(texts)

    def expect_too_many(self) -> None:
        """Shuffled captions hardly ever recur, and would only take the latents' room in the cache."""
        if isinstance(options := self._pipeline.options, ImageOptions) and options.shuffle_caption:
            self._cache = None

    def _encode_each(self, texts: Sequence[str]) -> Iterator[tuple[str, Encoded]]:
        """Encode each text alone, so that its rounding is the same whenever it is computed."""
        return ((text, self._encode([text])) for text in texts)

    def _key(self, text: str) -> str:
        return cache_key(self._identity, text)

    def _store(self, texts: Sequence[str], encoded: Encoded) -> None:
        if self._cache and not self._cache.is_full and not self._is_random:
            for text, row in zip(texts, _rows_of(tuple(part.cpu() for part in encoded)), strict=True):
                if all(part.isfinite().all() for part in row):
                    self._cache.put(self._key(text), row)

    def _tokenize(self, texts: Sequence[str]) -> torch.Tensor:
        tokens = self._tokenizer(list(texts), padding="max_length", max_length=self._length, truncation=True).input_ids
        return to_device(torch.tensor(tokens), self._runtime.device)

    @stage("text encoding")
    def _encode(self, texts: Sequence[str]) -> Encoded:
        if self._is_trained:
            return _as_tuple(self._read(self._model.get(), self._tokenize(texts)))
        before = global_random_state()
        # Autocast would undo the float32 layers with which T5 avoids overflow.
        with torch.no_grad(), autocast_to(torch.float32, self._runtime.device):
            encoded = self._read(self._model.get(), self._tokenize(texts))
        self._is_random |= global_random_state() != before  # by an edit, whose draws the cache would freeze
        return _as_tuple(encoded)


class BlockwiseTextEncoder(CachedTextEncoder):
    """Works block by block, so that the model is loaded whole only if the cache cannot stand in for it."""

    _kept_states: tuple[int, ...] = ()  # the hidden states that `_read` takes besides the output
    _strays = 0

    def __init__(self, runtime: Runtime, pipeline: PretrainedPipeline, role: str, length: int) -> None:
        super().__init__(runtime, pipeline, role, final_states, length)

    def _encode_missing(self, texts: Sequence[str]) -> Encoded:
        """A prompt that nobody foresaw must not bring the whole model in beside the denoiser."""
        self._strays += 1
        is_stray = self._cache and len(texts) == 1 and self._strays <= MOST_STRAY_TEXTS
        return next(self._encode_each(texts))[1] if is_stray else self._encode(texts)

    def _encode_each(self, texts: Sequence[str]) -> Iterator[tuple[str, Encoded]]:
        is_read_whole = self.role in self._runtime.loaded or self._pipeline.quantizer(self.role)
        by_blocks = self._by_blocks() if texts and not is_read_whole else None
        if not (by_blocks and by_blocks.fits_its_files()):
            yield from super()._encode_each(texts)
            return
        count = by_blocks.texts_a_round(self._length)
        for some in (texts[first : first + count] for first in range(0, len(texts), count)):
            before = global_random_state()
            encoded = by_blocks.encode(self._read, [self._tokenize([text]) for text in some])
            self._is_random |= global_random_state() != before
            yield from zip(some, map(_as_tuple, encoded), strict=True)

    @preserved_randomness()
    def _by_blocks(self) -> EncoderByBlocks:
        runtime, pipeline = self._runtime, self._pipeline
        return EncoderByBlocks(
            lambda: self._trimmed(pipeline.build(self.role)),
            pipeline.weight_files(self.role),
            runtime.dtype,
            runtime.device,
            runtime.cpu_kernels,
            self._kept_states,
        )


def encode_captions_ahead(encoders: Collection[CachedTextEncoder], captions: Sequence[str] | None) -> None:
    """Let each encoder do all its work and leave memory. None stands for too many captions to wait for."""
    for encoder in encoders:
        encoder.require_files()  # before any of them has spent time
    if captions is None:
        for encoder in encoders:
            encoder.expect_too_many()
        return say("With this much data, the text encoders stay in memory and encode captions as they come.")
    for encoder in encoders:
        encoder.encode_ahead(captions)
