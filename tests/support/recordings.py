"""Long recordings whose words and pauses are known, joined from Debian's asterisk-core-sounds-en-wav.

Allison Smith recorded the prompts, which are under CC BY-SA 3.0. To measure `prepare-speech` on ten minutes of them:

    python -m tests.support.recordings FOLDER openai/whisper-base
"""

import gzip
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy
import pytest
import soundfile

from steadytrain.__main__ import main
from steadytrain.parler.training.metrics import word_error_rate

SOUNDS = Path("/usr/share/asterisk/sounds/en")
TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
RATE = 8000

needs_prompts = pytest.mark.skipif(
    not (TRANSCRIPTS.exists() and (SOUNDS / "agent-pass.wav").exists()),
    reason="needs Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-wav",
)


class Prompt(NamedTuple):
    text: str
    start: float  # of its first and last 10 ms within 35 dB of its loudest
    end: float


def prompt_texts() -> dict[str, str]:
    """Those with a remark in brackets are tones, silences, or not spoken as written."""
    lines = (line.split(": ", 1) for line in gzip.decompress(TRANSCRIPTS.read_bytes()).decode().splitlines())
    texts = {line[0]: line[1] for line in lines if len(line) == 2 and not re.search(r"[\[(<]", line[1])}
    return {name: text for name, text in texts.items() if (SOUNDS / f"{name}.wav").exists()}


def join_prompts(path: Path, seconds: float, pauses=(0.4, 1.2)) -> list[Prompt]:
    """Write prompts of three words or more in a random order, with random pauses, over noise at -60 dB."""
    texts = {name: text for name, text in prompt_texts().items() if len(text.split()) >= 3}
    rng, parts, prompts, now = numpy.random.default_rng(0), [], [], 0.0
    for name in rng.permutation(sorted(texts)):
        if now >= seconds:
            break
        pause, (samples, _) = numpy.zeros(round(rng.uniform(*pauses) * RATE)), soundfile.read(SOUNDS / f"{name}.wav")
        powers = samples[: len(samples) // 80 * 80].reshape(-1, 80).var(axis=1)
        sounding = numpy.flatnonzero(powers > powers.max() / 10**3.5) / 100 + now + len(pause) / RATE
        prompts.append(Prompt(texts[name], sounding[0], sounding[-1] + 0.01))
        parts += [pause, samples * 10 ** (rng.uniform(-12, 0) / 20)]
        now += (len(pause) + len(samples)) / RATE
    whole = numpy.concatenate([*parts, numpy.zeros(RATE)])
    soundfile.write(path, whole + rng.normal(0, 1e-3, len(whole)), RATE)
    return prompts


def table_rows(folder: Path) -> list[dict]:
    return [json.loads(line) for line in (folder / "metadata.jsonl").read_text(encoding="utf-8").splitlines()]


def score_clips(rows: list[dict], prompts: list[Prompt]) -> dict[str, float]:
    """A boundary between prompts is found if one clip ends and the next starts within 0.3 s of it."""
    starts, ends = (numpy.array([row[side] for row in rows]) for side in ("start", "end"))
    true_starts, true_ends = numpy.array([prompt[1:] for prompt in prompts]).T
    errors = [true_starts[1:, None] - starts[1:], ends[:-1] - true_ends[:-1, None]]  # (boundary, cut); below 0 clips
    is_found = (abs(errors[0]) < 0.3) & (abs(errors[1]) < 0.3)
    margins = numpy.concatenate([error[is_found] for error in errors])
    covered = (numpy.minimum(ends, true_ends[:, None]) - numpy.maximum(starts, true_starts[:, None])).clip(0)
    whole = {"prompt": " ".join(each.text for each in prompts), "transcript": " ".join(row["text"] for row in rows)}
    return {
        "clips": len(rows),
        "boundaries": len(prompts) - 1,
        "boundaries found": int(is_found.any(axis=1).sum()),
        "other cuts": int((~is_found.any(axis=0)).sum()),
        "median margin": float(numpy.median(margins)),
        "least margin": float(margins.min()),
        "share of the prompts' time kept": float(covered.sum() / (true_ends - true_starts).sum()),
        "WER": word_error_rate([whole]),
    }


if __name__ == "__main__":
    folder, whisper = Path(sys.argv[1]), sys.argv[2]
    folder.mkdir(exist_ok=True)
    truth = join_prompts(folder / "talk.wav", 630)
    main(["prepare-speech", str(folder / "talk.wav"), str(folder / "clips"), f"--asr_model_name_or_path={whisper}"])
    print(json.dumps(score_clips(table_rows(folder / "clips"), truth), indent=1))
