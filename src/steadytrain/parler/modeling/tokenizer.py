"""The two tokenizers of a Parler-TTS model: one for the description of the voice, one for the words to speak."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer, PretrainedConfig

from steadytrain.core.console import warn
from steadytrain.core.errors import InputError
from steadytrain.core.models.pretrained import VOCABULARY_FILES, require_vocabulary
from steadytrain.parler.modeling.config import ParlerConfig
from steadytrain.parler.modeling.tensors import PretrainedFiles

DESCRIPTION_TOKENIZER_FOLDER = "description_tokenizer"
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
]


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in [*VOCABULARY_FILES, "tokenizer_config.json"])


class CopiedTokenizer:
    """A tokenizer that is saved as the very files it came from: transformers 4 cannot read what version 5 writes."""

    def __init__(self, folder: Path) -> None:
        if not holds_tokenizer(folder):
            raise InputError(f"{folder} holds no tokenizer. Name a model or a folder that has a tokenizer.json.")
        self.files = {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).is_file()}
        names_its_class = b'"tokenizer_class"' in self.files.get("tokenizer_config.json", b"")
        try:  # without a config, transformers would read the folder's and complain that it knows no "parler_tts"
            self.tokenizer = AutoTokenizer.from_pretrained(
                folder, config=PretrainedConfig() if names_its_class else None, trust_remote_code=False
            )
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise InputError(f"The tokenizer in {folder} cannot be loaded ({error}). Restore its files.") from error
        if self.tokenizer.vocab_files_names:  # a tokenizer of bytes needs none
            require_vocabulary(folder)
        self.pad_token_id: int = self.tokenizer.pad_token_id or 0

    def __len__(self) -> int:
        return len(self.tokenizer)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text.strip(), verbose=False)["input_ids"]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def loses_most_of(self, text: str) -> bool:
        """Count characters, because a whole run of unknown ones becomes a single token."""
        tokens = self.encode(text)
        if self.tokenizer.unk_token_id not in tokens:
            return False
        return 2 * len("".join(self.decode(tokens).split())) < len("".join(text.split()))

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name in TOKENIZER_FILES:
            if name in self.files:
                (folder / name).write_bytes(self.files[name])
            else:  # left by another tokenizer, it could take precedence over ours
                (folder / name).unlink(missing_ok=True)


@dataclass
class SpeechTokenizers:
    """Either may be absent from a model's files, which matters only once there is text to tokenize."""

    description: CopiedTokenizer | None = None
    prompt: CopiedTokenizer | None = None

    def both(self) -> tuple[CopiedTokenizer, CopiedTokenizer]:
        if self.description is None or self.prompt is None:
            absent = "prompt" if self.prompt is None else "description"
            which = "one" if self.prompt is None else "that of its text encoder, such as google/flan-t5-large,"
            raise InputError(
                f"The model's files have no {absent} tokenizer. Name {which} with --{absent}_tokenizer_name, "
                f"or with `{absent}_tokenizer=` in from_pretrained."
            )
        return self.description, self.prompt

    def save(self, folder: Path) -> None:
        if self.prompt is not None:
            self.prompt.save(folder)
        if self.description is not None:
            self.description.save(folder / DESCRIPTION_TOKENIZER_FOLDER)


def load_speech_tokenizers(
    files: PretrainedFiles, config: ParlerConfig, description_name: str | None = None, prompt_name: str | None = None
) -> SpeechTokenizers:
    """Load the named tokenizers, or else the model's own."""
    prompt_folder = files.sibling(prompt_name or files.name).folder()
    prompt = CopiedTokenizer(prompt_folder) if prompt_name or holds_tokenizer(prompt_folder) else None
    description = find_description_tokenizer(files, config) if description_name in (None, files.name) else None
    if description is None and description_name:
        folder = files.sibling(description_name).folder()
        inner = folder / DESCRIPTION_TOKENIZER_FOLDER
        description = CopiedTokenizer(inner if holds_tokenizer(inner) else folder)

    for role, tokenizer, rows in [
        ("description", description, config.stored["text_encoder"]["vocab_size"]),
        ("prompt", prompt, config.prompt_vocab_size),
    ]:
        if tokenizer is not None and len(tokenizer) > rows:
            raise InputError(
                f"The {role} tokenizer has {len(tokenizer):,} tokens, but the model has embeddings for {rows:,}. "
                f"Name the tokenizer that the model was trained with in --{role}_tokenizer_name."
            )
    return SpeechTokenizers(description, prompt)


def find_description_tokenizer(files: PretrainedFiles, config: ParlerConfig) -> CopiedTokenizer | None:
    """Give the text encoder's own tokenizer, or none: any other turns a description into other words.

    parler-tts saves only the prompt's tokenizer. Up to v1 that is the encoder's too, and both have tables of one size.
    """
    folder, text_encoder = files.folder(), config.stored["text_encoder"]
    if holds_tokenizer(folder / DESCRIPTION_TOKENIZER_FOLDER):
        return CopiedTokenizer(folder / DESCRIPTION_TOKENIZER_FOLDER)
    beside = CopiedTokenizer(folder) if holds_tokenizer(folder) else None
    is_t5s = beside is not None and type(beside.tokenizer).__name__.startswith("T5")
    is_shared = text_encoder["vocab_size"] == config.prompt_vocab_size
    if not (encoder_name := text_encoder.get("_name_or_path")):
        return beside if beside and (is_t5s or is_shared) and len(beside) <= text_encoder["vocab_size"] else None
    try:
        own = CopiedTokenizer(files.sibling(encoder_name).folder())
    except InputError as error:
        if is_t5s and is_shared:  # so that such a model works offline
            return beside
        warn(f"The tokenizer of {encoder_name}, this model's text encoder, cannot be loaded: {error}")
        return None
    return beside if beside and beside.tokenizer.get_vocab() == own.tokenizer.get_vocab() else own


def pad_token_rows(
    rows: Sequence[Sequence[int]], pad_token_id: int, side: str, length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return (row, length) token ids and their attention mask."""
    length = length or max(map(len, rows))
    ids = torch.full((len(rows), length), pad_token_id)
    mask = torch.zeros_like(ids)
    for index, row in enumerate(rows):
        place = slice(length - len(row), length) if side == "left" else slice(len(row))
        ids[index, place] = torch.as_tensor(row)
        mask[index, place] = 1
    return ids, mask
