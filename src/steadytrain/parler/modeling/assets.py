"""A Parler-TTS model as it lies on disk, in the layout that parler-tts reads and writes."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors.torch import save_file
from torch import Tensor

from steadytrain.core.errors import InputError
from steadytrain.parler.modeling.codec import AudioCodec
from steadytrain.parler.modeling.config import DecoderConfig, ParlerConfig
from steadytrain.parler.modeling.tensors import PretrainedFiles, tensors_under
from steadytrain.parler.modeling.tokenizer import CopiedTokenizer, SpeechTokenizers, load_speech_tokenizers

CODEC_PREFIX = "audio_encoder."
T5_EMBEDDING = "text_encoder.shared.weight"
T5_EMBEDDING_ALIAS = "text_encoder.encoder.embed_tokens.weight"
PLAIN_DESCRIPTION = "A person speaks clearly."
VOICE_FILE = "voice.json"  # ours alone: parler-tts hands unknown keys of its own files on to its classes
PARLER_FORMAT_VERSION = "4.46.1"  # the transformers release that parler-tts pins


@dataclass
class ParlerAssets:
    """Everything in a model's folder but the weights of the text encoder and the decoder."""

    config: ParlerConfig
    codec: AudioCodec
    tokenizers: SpeechTokenizers
    generation_config: dict[str, Any]
    voice: dict[str, Any] = field(default_factory=dict)  # the `description` that was commonest in training

    def __post_init__(self) -> None:
        if (codebooks := self.config.decoder.num_codebooks) > self.codec.num_codebooks:
            raise InputError(f"num_codebooks is {codebooks}, but the codec has {self.codec.num_codebooks}.")

    @classmethod
    def read(
        cls,
        files: PretrainedFiles,
        description_tokenizer: str | None = None,
        prompt_tokenizer: str | None = None,
        tensors: dict[str, Tensor] | None = None,  # in place of those among the files
    ) -> Self:
        config = ParlerConfig.from_dict(files.read_json("config.json"), files.name)
        tokenizers = load_speech_tokenizers(files, config, description_tokenizer, prompt_tokenizer)
        codec = AudioCodec(config.stored["audio_encoder"], tensors_under(CODEC_PREFIX, tensors or files.tensors()))
        voice = {key: value for key, value in files.read_json(VOICE_FILE, required=False).items() if key != "base"}
        return cls(config, codec, tokenizers, files.read_json("generation_config.json", required=False), voice)

    @classmethod
    def assemble(
        cls,
        text_encoder: PretrainedFiles,
        codec_files: PretrainedFiles,
        prompt_tokenizer: PretrainedFiles | None,
        prompt_cross_attention: bool,
        decoder_settings: dict[str, Any],
    ) -> Self:
        """The assets of a new model, whose special tokens come right after the codec's codes."""
        codec_config = codec_files.read_json("config.json")
        if "latent_dim" in codec_config:
            codec_config["model_type"] = "dac_on_the_hub"
        codec = AudioCodec(codec_config, codec_files.tensors())
        text_config = text_encoder.read_json("config.json") | {"_name_or_path": text_encoder.name}
        description = CopiedTokenizer(text_encoder.folder())
        prompt = description if prompt_tokenizer is None else CopiedTokenizer(prompt_tokenizer.folder())

        end, start = codec.codebook_size, codec.codebook_size + 1
        tokens: dict[str, Any] = {"pad_token_id": end, "eos_token_id": end, "bos_token_id": start}
        sizes: dict[str, Any] = {
            "vocab_size": end + 64,
            "num_codebooks": codec.num_codebooks,
            "max_position_embeddings": 4096,
        }
        decoder = DecoderConfig(**(tokens | sizes | decoder_settings))
        stored = {
            "architectures": ["ParlerTTSForConditionalGeneration"],
            "model_type": "parler_tts",
            "transformers_version": PARLER_FORMAT_VERSION,
            "is_encoder_decoder": True,
            "vocab_size": text_config["vocab_size"] if prompt is description else len(prompt),
            "prompt_cross_attention": prompt_cross_attention,
            "text_encoder": text_config,
            "audio_encoder": codec_config,
            "decoder": asdict(decoder) | {"model_type": "parler_tts_decoder", "tie_word_embeddings": False},
        }
        config = ParlerConfig.from_dict(stored, "the new model")
        generation = tokens | {"decoder_start_token_id": start, "do_sample": True, "max_length": 2580}
        return cls(config, codec, SpeechTokenizers(description, prompt), generation)

    def write(self, folder: Path, tensors: dict[str, Tensor], base: dict[str, Any] | None = None) -> None:
        """Write a whole model, given the tensors of its text encoder and decoder."""
        folder.mkdir(parents=True, exist_ok=True)
        tensors = tensors | {CODEC_PREFIX + name: tensor for name, tensor in self.codec.tensors.items()}
        tensors.pop(T5_EMBEDDING_ALIAS, None)
        # Renamed into place: the file that it replaces may be the one that this model is still mapped from.
        partial = folder / "model.safetensors.partial"
        on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        save_file(on_cpu, partial, metadata={"format": "pt"})
        partial.replace(folder / "model.safetensors")
        self.write_settings(folder, base)
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors makes its files private

    def write_settings(self, folder: Path, base: dict[str, Any] | None = None) -> None:
        """Write all but the tensors. `base` names the model that an adapter in the folder was trained on."""
        documents = {"config.json": self.config.to_dict(), "preprocessor_config.json": self.feature_extractor()}
        if self.generation_config:
            documents["generation_config.json"] = self.generation_config
        if voice := self.voice | ({"base": base} if base else {}):
            documents[VOICE_FILE] = voice
        else:
            (folder / VOICE_FILE).unlink(missing_ok=True)
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        self.tokenizers.save(folder)

    def feature_extractor(self) -> dict[str, Any]:
        """We need none, but parler-tts's trainer and demo look for one beside the weights."""
        common = {"feature_size": 1, "padding_value": 0.0, "sampling_rate": self.codec.sampling_rate}
        if self.codec.is_legacy:
            return common | {"feature_extractor_type": "EncodecFeatureExtractor"}
        return common | {"feature_extractor_type": "DacFeatureExtractor", "hop_length": self.codec.hop_length}


def uncompiled_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`torch.compile` wraps a module, which adds a level to its tensors' names."""
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}


def network_tensors(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leave out the codec, and keep T5's embedding, which has two names, under the usual one."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.startswith(CODEC_PREFIX)}
    if T5_EMBEDDING_ALIAS in tensors:
        tensors.setdefault(T5_EMBEDDING, tensors.pop(T5_EMBEDDING_ALIAS))
    return tensors
