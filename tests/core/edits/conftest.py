import itertools
import re
import textwrap

import pytest
import torch
from safetensors.torch import load_file

from tests.support.training import run_file, script_path


def patched(text, diff):
    """Apply changes as the manual shows them: lines are found in order, and `...` stands for the rest of one."""
    lines, at, indent = text.splitlines(), -1, ""
    for sign, code in ((line[0], line[1:]) for line in diff.splitlines() if line.strip()):
        if sign == "+":
            lines.insert(at := at + 1, indent + code)
            continue
        pattern = re.compile(r"( *)" + re.escape(code.strip()).replace(r"\.\.\.", ".*") + "( +#.*)?")
        at = next(place for place in range(at + 1, len(lines)) if pattern.fullmatch(lines[place]))
        indent = pattern.fullmatch(lines[at])[1]
        if sign == "-":
            del lines[at]
            at -= 1
    return "\n".join(lines) + "\n"


@pytest.fixture
def edit(tmp_path):
    """Write an edited copy of a script."""
    numbers = itertools.count()

    def write(diff, trainer="lora"):
        original = script_path(trainer)
        copy = tmp_path / f"edited_{next(numbers)}.py"
        text = original.read_text().replace("import torch\n", "import random\nimport numpy as np\nimport torch\n", 1)
        copy.write_text(patched(text, textwrap.dedent(diff) if diff.startswith("\n") else diff))
        return copy

    return write


@pytest.fixture
def run(flags, tmp_path):
    def run_script(script, name="out", trainer="lora", **changes):
        run_file(script, flags(trainer, name, **changes))
        return tmp_path / name

    return run_script


def saved_tensors(folder):
    """All that a result or a checkpoint holds of trained weights."""
    paths = [*folder.glob("*.safetensors"), *folder.glob("unet*/*.safetensors")]
    return {str(path.relative_to(folder)): load_file(path) for path in paths}


@pytest.fixture
def run_and_resume(run):
    """Train three steps, and the last two again from a checkpoint. Both must end alike."""

    def check(script, **changes):
        whole = run(script, "whole", max_train_steps=3, checkpointing_steps=1, **changes)
        torch.rand(1)
        resumed = run(script, "resumed", max_train_steps=3, resume_from_checkpoint=whole / "checkpoint-1", **changes)
        assert saved_tensors(whole)
        torch.testing.assert_close(saved_tensors(resumed), saved_tensors(whole), rtol=0, atol=0)
        return whole

    return check
