"""Count the operators of one forward and backward pass of a LoRA trainer, on the forecast's fake device.

    python scripts/count_operators.py

At small batches a GPU waits for the host, which pays for every operator. Views are left out. This needs no weights, no
GPU and no network.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmark_probe import OperatorCount
from memory_table import script_and_options

from steadytrain.api import Run
from steadytrain.core.loop.unkept import UnkeptWatch
from steadytrain.diffusion.forecast.simulation import Machine, simulate

ROWS = {"SD 1.5 LoRA": ["--mixed_precision=fp16", "--train_batch_size=4"], "FLUX.1 LoRA": []}


def count_operators(title: str, folder: Path) -> int:
    script, options = script_and_options(title, folder, *ROWS[title])
    counting, backward = OperatorCount(), Run.backward

    def counted(*arguments: Any) -> None:
        with counting:
            backward(*arguments)

    # The first step takes checksums of the models, which few others do.
    with patch.object(Run, "backward", counted), patch.object(UnkeptWatch, "_on_call", lambda *_: None):
        simulate(script.main, options, Machine())
    return counting.total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW")
    for title in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            count = count_operators(title, Path(folder))
        print(f"{title}: {count} operators")


if __name__ == "__main__":
    main()
