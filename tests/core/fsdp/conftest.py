"""FSDP2 on real gloo ranks. Each launch plays many scenarios."""

import itertools
import pickle
import textwrap
from pathlib import Path

import pytest

from tests.core.edits.conftest import patched
from tests.support import scenarios
from tests.support.scenarios import Scenario
from tests.support.training import (
    run_file,
    script_path,
)

FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
RUN = {"max_train_steps": 4, "checkpointing_steps": 2, "eval_steps": 4, "max_grad_norm": 0.01}
RUN |= {"lr_scheduler": "linear", "lr_warmup_steps": 1, "train_batch_size": 1}
SHORT = {"max_train_steps": 2}
COMPILED = FSDP | {"ACCELERATE_DYNAMO_BACKEND": "aot_eager"}


def fsdp(**settings):
    return FSDP | {f"FSDP_{name.upper()}": str(value) for name, value in settings.items()}


FEW_BLOCKS = fsdp(transformer_cls_to_wrap="CrossAttnDownBlock2D,UNetMidBlock2DCrossAttn")  # each costs messages


@pytest.fixture
def play(start, tmp_path):
    """Play the scenarios in one job, and give each one's exit codes and output."""
    numbers = itertools.count()

    def launch(ranks=2, ends_with=0, **plan):
        (path := tmp_path / f"plan-{next(numbers)}").write_bytes(pickle.dumps(plan))
        job = start(Path(scenarios.__file__), [str(path)], ranks=ranks)
        assert job.exit_codes() == [ends_with] * ranks, job.output
        outcomes = [pickle.loads(path.with_suffix(f".{rank}").read_bytes()) for rank in range(ranks)]
        return {
            name: ([outcome[name][0] for outcome in outcomes], "".join(outcome[name][1] for outcome in outcomes))
            for name in outcomes[0]
        }

    return launch


@pytest.fixture
def scenario(flags, tmp_path):
    def describe(trainer, name, environment=FEW_BLOCKS, prelude=None, edit="", **changes):
        script = tmp_path / f"{name}.py"
        script.write_text(patched(script_path(trainer).read_text(), textwrap.dedent(edit)))
        return Scenario(script, flags(trainer, name, **RUN | changes), environment, prelude)

    return describe


@pytest.fixture
def alone(tmp_path):
    """Do a scenario's run in this process, with the samples of all ranks in each step."""

    def run(scenario, accumulation=2):
        output = tmp_path / f"{scenario.script.stem}-alone"
        changes = [f"--output_dir={output}", f"--gradient_accumulation_steps={accumulation}"]
        run_file(scenario.script, [*scenario.arguments, *changes])
        return output

    return run
