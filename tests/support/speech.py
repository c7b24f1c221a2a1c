"""Tiny Parler-TTS models and clips for tests."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import soundfile
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

GOLDEN = Path(__file__).parents[1] / "data" / "parler"
TEXT_INPUTS = ["input_ids", "attention_mask", "prompt_input_ids", "prompt_attention_mask"]
SPOKEN_WORDS = ["one", "two quick", "three lazy dogs", "four", "five over the fox", "six there", "seven", "hello room"]


def tiny_parler(folder: Path, layout: str = "v1", dropout: float = 0.0, **decoder_settings) -> Path:
    """Copy a reference model ("v1" or "rope_gqa") to `folder`, by default without dropout."""
    shutil.copytree(GOLDEN / layout, folder, ignore=shutil.ignore_patterns("expected.*", "texts.json"))
    config = json.loads((folder / "config.json").read_text())
    config["decoder"] |= {"dropout": dropout, **decoder_settings}
    config["text_encoder"]["dropout_rate"] = dropout
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_json(path: Path, change) -> None:
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def letter_tokenizer(folder: Path) -> Path:
    """A tokenizer unlike the reference models' own."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<unk>", *"abcdefghijklmnopqrstuvwxyz "])}
    tokenizer = Tokenizer(BPE(vocabulary, [], unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    return folder


def chirp(index: int, seconds: float, rate: int = 16_000) -> np.ndarray:
    """A waveform that differs with `index`."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (180 + 70 * index) * time * (1 + 2 * time))).astype(np.float32)


def clip_rows(count: int) -> list[dict[str, str]]:
    return [
        {
            "file_name": f"clip{index:02}.wav",
            "text": SPOKEN_WORDS[index % len(SPOKEN_WORDS)] + "!" * (index // len(SPOKEN_WORDS)),
            "description": ["A man talks fast.", "A calm female voice speaks slowly.", "A deep voice."][index % 3],
        }
        for index in range(count)
    ]


def write_clips(folder: Path, count: int = 8, seconds: float = 0.1, spread: float = 0.03) -> Path:
    """Write `count` WAV files, each `spread` seconds longer than the last, and their metadata.csv."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = clip_rows(count)
    for index, row in enumerate(rows):
        soundfile.write(folder / row["file_name"], chirp(index, seconds + spread * index), 16_000)
    with (folder / "metadata.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder
