"""Parler-TTS: T5 reads a description of the voice, and a decoder turns the words to speak into a codec's codes."""

import contextlib
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForTextEncoding

from steadytrain.core.console import warn, with_progress
from steadytrain.core.errors import InputError
from steadytrain.core.lora.forward import adapter_casts_kept
from steadytrain.core.models.precision import casts_kept
from steadytrain.core.models.recompute import recompute_activations
from steadytrain.parler.modeling.assets import (
    PLAIN_DESCRIPTION,
    T5_EMBEDDING,
    T5_EMBEDDING_ALIAS,
    ParlerAssets,
    network_tensors,
    uncompiled_names,
)
from steadytrain.parler.modeling.attention import KERNELS_WITHOUT_PLANS, SinusoidalPositions, sinusoid_table
from steadytrain.parler.modeling.decoder import CodeDecoder, TextConditioning, steps_without_padding
from steadytrain.parler.modeling.delay_pattern import (
    codebook_cross_entropy,
    combine_codebook_losses,
    inputs_and_targets,
    undelay_codes,
)
from steadytrain.parler.modeling.generation import SamplingSettings, generate_delayed_codes
from steadytrain.parler.modeling.loading import read_parler
from steadytrain.parler.modeling.pieces import split_for_speech
from steadytrain.parler.modeling.tensors import PretrainedFiles, require_matching_tensors

PAUSE_BETWEEN_PIECES = 0.3  # seconds


class ParlerOutput(NamedTuple):
    loss: Tensor
    per_codebook_losses: Tensor  # before codebook weights
    logits: Tensor | None  # (batch, codebook, step, vocabulary)


class GeneratedSpeech(NamedTuple):
    """The first two names are parler-tts's."""

    sequences: Tensor  # (batch, samples) of audio, padded with zeros
    audios_length: list[int]
    codes: Tensor  # (batch, codebook, frames); rows that ended early are filled with the end token
    delayed: Tensor  # the same tokens as they were generated


def encode_description(text_encoder: nn.Module, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Run T5, but never under float16 autocast, whose range its activations exceed."""
    device = input_ids.device.type
    keep_autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != torch.float16
    # A trained encoder may be recomputed in the backward pass, outside this block, and must meet the same kernel there.
    is_trained = torch.is_grad_enabled() and next(text_encoder.parameters()).requires_grad
    kernels = contextlib.nullcontext() if is_trained else sdpa_kernel(KERNELS_WITHOUT_PLANS)
    with torch.autocast(device, dtype=torch.bfloat16, enabled=keep_autocast), kernels:
        return text_encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class ParlerTTS(nn.Module):
    """Build one with `from_pretrained` or `from_parts`.

    Throughout, `input_ids` are the description's tokens and `prompt_input_ids` those of the words to speak.
    """

    _repeated_blocks = ("CodeDecoderLayer",)

    def __init__(self, assets: ParlerAssets) -> None:
        super().__init__()
        self.assets = assets
        self.config, self.codec = assets.config, assets.codec
        self.sampling_rate = assets.codec.sampling_rate
        sizes = self.config.decoder
        text_config = AutoConfig.for_model(**({"model_type": "t5"} | self.config.stored["text_encoder"]))
        projects = text_config.d_model != sizes.hidden_size and sizes.cross_attention_hidden_size is None

        self.text_encoder = AutoModelForTextEncoding.from_config(text_config, dtype=torch.float32)
        self.decoder = CodeDecoder(sizes)
        self.enc_to_dec_proj = nn.Linear(text_config.d_model, sizes.hidden_size) if projects else nn.Identity()
        self.embed_prompts = nn.Embedding(self.config.prompt_vocab_size, sizes.hidden_size)
        self.embed_positions = SinusoidalPositions(sizes) if self.config.prompt_cross_attention else None

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | PathLike[str],
        *,
        adapter: str | PathLike[str] | None = None,
        dtype: torch.dtype | str = torch.float32,
        torch_dtype: torch.dtype | str | None = None,  # the same, as transformers 4 and parler-tts call it
        description_tokenizer: str | None = None,
        prompt_tokenizer: str | None = None,
        revision: str | None = None,
        cache_dir: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Load a model and its tokenizers from a folder or the Hub, in evaluation mode.

        `adapter`, a file or its folder, is merged in. A checkpoint that holds only an adapter is loaded over its base.
        """
        wanted = torch_dtype or dtype
        if not isinstance(chosen := getattr(torch, wanted, None) if isinstance(wanted, str) else wanted, torch.dtype):
            raise InputError(f"dtype must be float32, bfloat16 or float16, not {wanted!r}.")
        files = PretrainedFiles(str(name_or_path), revision, cache_dir, token)
        adapter_path = None if adapter is None else Path(adapter).expanduser()
        return cls.from_tensors(*read_parler(files, adapter_path, description_tokenizer, prompt_tokenizer), chosen)

    @classmethod
    def from_tensors(cls, assets: ParlerAssets, stored: dict[str, Tensor], dtype: torch.dtype = torch.float32) -> Self:
        with torch.device("meta"):
            model = cls(assets)
        expected, tensors = network_tensors(model.state_dict()), network_tensors(stored)
        for name in expected.keys() - tensors.keys():
            if name.endswith("embed_positions.weights"):
                tensors[name] = sinusoid_table(*expected[name].shape)
        require_matching_tensors(expected, tensors, "The model")

        text_dtype = torch.float32 if dtype == torch.float16 else dtype
        tensors = {
            name: tensor.to(text_dtype if name.startswith("text_encoder.") else dtype, copy=True)
            for name, tensor in tensors.items()
        }
        model.load_state_dict(tensors | {T5_EMBEDDING_ALIAS: tensors[T5_EMBEDDING]}, assign=True)
        model.text_encoder.set_input_embeddings(model.text_encoder.shared)
        return model.eval()

    @classmethod
    def from_parts(
        cls,
        text_encoder: str | PathLike[str],
        codec: str | PathLike[str],
        *,
        prompt_tokenizer: str | None = None,
        prompt_cross_attention: bool = False,
        **decoder_settings: Any,
    ) -> Self:
        """Start a model from a pretrained T5 and DAC. `decoder_settings` are fields of `DecoderConfig`."""
        text_files = PretrainedFiles(str(text_encoder))
        prompt_files = PretrainedFiles(prompt_tokenizer) if prompt_tokenizer else None
        codec_files = PretrainedFiles(str(codec))
        model = cls(
            ParlerAssets.assemble(text_files, codec_files, prompt_files, prompt_cross_attention, decoder_settings)
        )
        model.text_encoder = AutoModelForTextEncoding.from_pretrained(
            text_files.whole_folder(), dtype=torch.float32, use_kernels=False
        )
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding) and not name.startswith("text_encoder"):
                nn.init.normal_(module.weight, std=model.config.decoder.initializer_factor)
        return model.eval()

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write a folder that `from_pretrained` and parler-tts both load."""
        self.assets.write(Path(folder), uncompiled_names(self.state_dict()))

    @property
    def device(self) -> torch.device:
        return self.embed_prompts.weight.device

    def gradient_checkpointing_enable(self) -> None:
        """Recompute each layer in the backward pass. A frozen text encoder has no such pass, and is left alone."""
        self.decoder.stack.gradient_checkpointing = True
        if hasattr(self, "text_encoder") and self.text_encoder.shared.weight.requires_grad:
            recompute_activations(self.text_encoder)

    def condition(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        prompt_input_ids: Tensor,
        prompt_attention_mask: Tensor | None,
        description_states: Tensor | None = None,
    ) -> TextConditioning:
        if description_states is None:
            description_states = encode_description(self.text_encoder, input_ids, attention_mask)
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        prompt_mask = (
            torch.ones_like(prompt_input_ids) if prompt_attention_mask is None else prompt_attention_mask
        ).bool()
        prompt = self.embed_prompts(prompt_input_ids)
        memory = self.enc_to_dec_proj(description_states.to(prompt.dtype)) * mask[..., None]
        if self.embed_positions is None:
            return TextConditioning(memory, mask, prompt, prompt_mask)
        memory = torch.cat([memory, prompt + self.embed_positions(prompt.shape[1])], dim=1)
        return TextConditioning(memory, torch.cat([mask, prompt_mask], dim=1), prompt[:, :0], prompt_mask[:, :0])

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        prompt_input_ids: Tensor,
        prompt_attention_mask: Tensor | None,
        labels: Tensor,
        *,
        description_states: Tensor | None = None,
        loss_reduction: str = "mean",
        loss_only: bool = False,
    ) -> ParlerOutput:
        """Score `labels`: (batch, step, codebook) codes in the delay pattern, padded with -100.

        `description_states` stand in for the text encoder's output. `loss_only` gives up the logits, and in return
        skips the padding where that pays.
        """
        text = self.condition(input_ids, attention_mask, prompt_input_ids, prompt_attention_mask, description_states)
        inputs, targets = inputs_and_targets(labels, self.config)
        if loss_only and (wanted := steps_without_padding(labels, text.prefix_mask)) is not None:
            places = wanted.nonzero(as_tuple=True)  # this waits for a GPU, so it comes before the decoder's work
            logits, targets = self.decoder.logits(self.decoder.stack(inputs, text, wanted)[places]), targets[places]
        else:
            logits = self.decoder.logits(self.decoder.stack(inputs, text))
        losses = codebook_cross_entropy(logits.flatten(0, -3), targets.flatten(0, -2), loss_reduction)
        loss = combine_codebook_losses(losses, self.config.decoder.codebook_weights)
        return ParlerOutput(loss, losses, None if loss_only else logits.transpose(1, 2))

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        prompt_input_ids: Tensor,
        prompt_attention_mask: Tensor | None = None,
        description_states: Tensor | None = None,
        generator: torch.Generator | None = None,
        return_dict_in_generate: bool = False,
        **sampling: Any,
    ) -> Any:
        """Return (batch, samples) of audio, or with `return_dict_in_generate` a `GeneratedSpeech`.

        `sampling` holds fields of `SamplingSettings`, which override the model's `generation_config.json`.
        """
        settings = SamplingSettings.choose(self.assets.generation_config, sampling)
        text = self.condition(input_ids, attention_mask, prompt_input_ids, prompt_attention_mask, description_states)
        with casts_kept(), adapter_casts_kept(self.decoder):
            delayed = generate_delayed_codes(self.decoder, text, self.config, settings, generator)
        codes = undelay_codes(delayed[..., 1:], frames=delayed.shape[-1] - delayed.shape[-2])
        waveforms = [self.codec.decode(clip) for clip in codes]
        speech = GeneratedSpeech(pad_sequence(waveforms, batch_first=True), list(map(len, waveforms)), codes, delayed)
        return speech if return_dict_in_generate else speech.sequences

    def usual_description(self) -> str:
        """Give the description that was commonest in training. Another may not call up the voice."""
        if "description" not in self.assets.voice:
            warn(
                "This model does not record the description that it was trained with. If that was not "
                f"{PLAIN_DESCRIPTION!r}, give it with --description, or with `description=` in speak."
            )
        return self.assets.voice.get("description", PLAIN_DESCRIPTION)

    def speak(self, text: str, description: str | None = None, **sampling: Any) -> numpy.ndarray:
        """Return `text` in the described voice, as a waveform at `sampling_rate`.

        A long text is spoken a few sentences at a time, and the limits on length hold for each such piece.
        """
        description_tokenizer, prompt_tokenizer = self.assets.tokenizers.both()
        description = self.usual_description() if description is None else description
        input_ids = torch.tensor([description_tokenizer.encode(description)], device=self.device)
        if prompt_tokenizer.loses_most_of(text):
            warn("Most of the text is <unk> to the model's tokenizer, and cannot be spoken.")
        pieces, waveforms, cut_off = split_for_speech(text), [], []
        pause = numpy.zeros(round(PAUSE_BETWEEN_PIECES * self.sampling_rate), numpy.float32)
        for piece in with_progress(pieces, "Speaking"):
            prompt_input_ids = torch.tensor([prompt_tokenizer.encode(piece)], device=self.device)
            speech = self.generate(
                input_ids, prompt_input_ids=prompt_input_ids, return_dict_in_generate=True, **sampling
            )
            if not (speech.codes[0, 0] == self.config.decoder.eos_token_id).any():
                cut_off.append((piece, speech.audios_length[0] / self.sampling_rate))
            waveforms += [pause, speech.sequences[0].cpu().numpy()]
        for piece, seconds in cut_off:
            warn(
                f"The speech of {piece[:60]!r} was cut off at the length limit, after {seconds:.1f} s. Raise "
                "max_length, or try another seed."
            )
        return numpy.concatenate(waveforms[1:])
