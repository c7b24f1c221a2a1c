from pathlib import Path

from steadytrain.check.source.rules import mended, suspicions
from steadytrain.check.source.script import Script

TRAINER = (Path(__file__).parent / "trainer.py").read_text()
HALF, CLIPPING, HOOKS = "half_precision_weights", "clipping_misses_weights", "checkpoint_loses_weights"
RESUME, PRUNING = "resume_repeats_samples", "prunes_before_saving"


def edited(*changes, text=TRAINER):
    """The trainer with each old text, which must be in it, replaced by the new one after it."""
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def between(first, last):
    """The trainer's text from `first` up to `last`."""
    return TRAINER[TRAINER.index(first) : TRAINER.index(last)]


def verdicts(text):
    return {item.kind: "fixable" if item.edits else "advice" for item in suspicions(Script(text.encode()))}


def fixed(text):
    return mended(Script(text.encode())).source
