"""Choose a run's sample images and sound, few and small enough to be part of one page."""

import contextlib
import io
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from steadytrain.commands.report.runs import RecordedRun
from steadytrain.core.checkpoints.manifest import read_record
from steadytrain.core.checkpoints.names import SAMPLES_NAME

MOST_STEPS_SHOWN = 16
MOST_PROMPTS_SHOWN = 4
MOST_IMAGES_SHOWN = 4
MOST_CLIPS_SHOWN = 2
LARGEST_IMAGE = (768, 768)
_IMAGE_NAME = re.compile(r"step-[0-9]+-prompt-([0-9]+)-([0-9]+)\.png")


@dataclass
class StepSamples:
    step: int
    images: list[tuple[str, list[bytes]]] = field(default_factory=list)  # each prompt, and its JPEGs
    clips: list[tuple[str, bytes]] = field(default_factory=list)  # the text, and WAV


def read_samples(run: RecordedRun) -> list[StepSamples]:
    """Take steps evenly from first to last, and the one nearest to the best."""
    paths = defaultdict(list)
    for path in run.folder.glob("samples/step-*"):
        if match := SAMPLES_NAME.match(path.name):
            paths[int(match[1])].append(path)
    if not (steps := sorted(paths)):
        return []
    chosen = {steps[place] for place in np.linspace(0, len(steps) - 1, MOST_STEPS_SHOWN - 1).round().astype(int)}
    chosen.add(min(steps, key=lambda step: abs(step - (run.best_step or 0))))
    found = (
        StepSamples(step, _read_images(paths[step], run.prompts), _read_clips(paths[step])) for step in sorted(chosen)
    )
    return [samples for samples in found if samples.images or samples.clips]


def _read_images(paths: list[Path], prompts: list[str]) -> list[tuple[str, list[bytes]]]:
    """The run's prompts serve for files that do not hold their own."""
    rows = defaultdict(list)
    places = ((int(match[1]), int(match[2]), path) for path in paths if (match := _IMAGE_NAME.fullmatch(path.name)))
    for row, column, path in sorted(places):
        if row < MOST_PROMPTS_SHOWN and column < MOST_IMAGES_SHOWN:
            with (
                contextlib.suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError),
                Image.open(path) as image,
            ):
                prompt = image.info.get("Description", prompts[row] if row < len(prompts) else "")
                image.thumbnail(LARGEST_IMAGE)
                image.convert("RGB").save(encoded := io.BytesIO(), "JPEG", quality=85)
                rows[row, str(prompt)].append(encoded.getvalue())
    return [(prompt, images) for (_, prompt), images in rows.items()]


def _read_clips(paths: list[Path]) -> list[tuple[str, bytes]]:
    texts, clips = {}, []
    for folder in filter(Path.is_dir, paths):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            rows = map(read_record, (folder / "metadata.jsonl").read_bytes().splitlines())
            texts = {row["file_name"]: row["prompt"] for row in rows}
        clips += sorted(folder.glob("*.wav"))[:MOST_CLIPS_SHOWN]
    return [(texts.get(clip.name, clip.name), clip.read_bytes()) for clip in clips]
