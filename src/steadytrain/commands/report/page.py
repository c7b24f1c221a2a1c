"""`steadytrain report`: one page that needs no other file, no script and no network."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from steadytrain.commands.report.charts import RUN_COLOURS, draw_chart
from steadytrain.commands.report.runs import RecordedRun, read_run
from steadytrain.commands.report.samples import read_samples
from steadytrain.core.errors import InputError
from steadytrain.core.files import write_atomically

REPORT_FILE = "report.html"
CHART_TITLES = {"eval_loss": "eval_loss", "loss": "Training loss", "lr": "Learning rate", "grad_norm": "Gradient norm"}


def write_report(folders: Sequence[str]) -> Path:
    """Write the page into the first run's folder, and return its path."""
    if len(folders) > len(RUN_COLOURS):
        raise InputError(f"A report compares up to {len(RUN_COLOURS)} runs, not {len(folders)}.")
    try:
        runs = [read_run(folder) for folder in folders]
        if (path := runs[0].folder / REPORT_FILE).exists() and b": training report</title>" not in path.read_bytes():
            raise InputError(f"{path} exists, and is no report of this command. Move it.")
        write_atomically(path, _render(runs).encode(errors="backslashreplace"))  # file names may hold surrogates
    except OSError as error:
        raise InputError(f"Cannot make the report: {error}.") from error
    return path


def _render(runs: Sequence[RecordedRun]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    columns = {column for run in runs for column in run.curves}
    scores = {name: name for name in sorted(columns) if name.startswith("eval_") and "codebook" not in name}
    titles = {column: title for column, title in (CHART_TITLES | scores).items() if column in columns}
    names = sorted({name for run in runs for name in run.options})
    options = {name: [_shown(run.options, name) for run in runs] for name in names}
    return environment.get_template("page.html").render(
        runs=list(zip(runs, RUN_COLOURS, map(read_samples, runs), strict=False)),
        charts={title: draw_chart(runs, column) for column, title in titles.items()},
        options=options,
        differing={name: values for name, values in options.items() if len(set(values)) > 1},
    )


def _shown(options: dict[str, Any], name: str) -> str:
    value = options.get(name)
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
