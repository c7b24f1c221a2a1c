"""Tiny Parler-TTS models and clips for tests."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from steadytrain.parler.data.audio import Recording, read_channels
from tests.support.training import train_in_process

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


def read_recording(stored, max_seconds: float) -> Recording:
    channels, rate, *_ = read_channels(stored, max_seconds)
    return Recording(channels.mean(axis=1), rate)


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


def write_speech_dataset(folder: Path, splits: dict[str, list[dict]]) -> Path:
    """Write a data set as parquet files. A row's `audio` is given as (index, seconds), and stored as WAV bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        stored = [
            row | {"audio": {"bytes": wav_bytes(*row["audio"]), "path": None}} if "audio" in row else row
            for row in rows
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), folder / f"{split}.parquet")
    return folder


def wav_bytes(index: int, seconds: float) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, chirp(index, seconds), 16_000, format="WAV")
    return file.getvalue()


def parler_arguments(**flags) -> list[str]:
    """Flags for a short, quiet run. A value of None leaves one of them out."""
    usual = {"per_device_train_batch_size": 2, "learning_rate": 1e-3, "report_to": "none"}
    return [f"--{flag}={value}" for flag, value in (usual | flags).items() if value is not None]


def train_parler(*arguments: str, **flags) -> list[dict]:
    """Run the trainer in this process, and return the rows of its metrics.jsonl."""
    words = [*arguments, *(parler_arguments(**flags) if flags else [])]
    train_in_process("parler", words)
    folder = next(word for word in reversed(words) if word.startswith("--output_dir=")).partition("=")[2]
    metrics = Path(folder, "metrics.jsonl")
    return [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []


def column_of(rows: list[dict], name: str = "loss") -> list[float]:
    return [row[name] for row in rows if name in row]


def texts(samples, column="prompt"):
    return samples.clips.table[column].to_pylist()


def spoken(count, **columns):
    return [
        {"audio": (index, 0.1), "text": f"clip {index}"} | {name: values[index] for name, values in columns.items()}
        for index in range(count)
    ]


def spoil_tensor(folder: Path, name: str) -> Path:
    """Put a NaN into one of a model's tensors."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors[name].view(-1)[0] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    return folder
