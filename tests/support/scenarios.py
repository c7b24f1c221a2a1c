"""Run many scripts in one job, as starting its processes costs more than a tiny run. Give it a pickled list."""

import contextlib
import gc
import os
import pickle
import runpy
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState


class Scenario(NamedTuple):
    """`prelude` is a picklable function that is given a MonkeyPatch."""

    script: Path
    arguments: list[str]
    environment: dict[str, str]
    prelude: object = None


def play(scenario, log):
    """Return the exit code and all that was printed."""
    code = 0
    with pytest.MonkeyPatch.context() as patch, log.open("w") as printed:
        patch.setattr(Accelerator, "end_training", lambda _: None)  # it would disconnect the ranks
        patch.setattr(sys, "argv", [str(scenario.script), *scenario.arguments])
        for name, value in scenario.environment.items():
            patch.setenv(name, value)
        if scenario.prelude:
            scenario.prelude(patch)
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                runpy.run_path(str(scenario.script), run_name="__main__")
        except SystemExit as ending:
            code = ending.code
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return code, log.read_text()


if __name__ == "__main__":
    gc.freeze()
    plan, outcomes = Path(sys.argv[1]), {}
    for name, scenario in pickle.loads(plan.read_bytes()).items():
        print(f"Scenario {name}", flush=True)
        outcomes[name] = play(scenario, plan.with_name(f"{name}-{os.environ['RANK']}.log"))
        plan.with_suffix(f".{os.environ['RANK']}").write_bytes(pickle.dumps(outcomes))
