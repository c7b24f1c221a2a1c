"""A report's charts. Runs are told apart by colour alone, so that no text of a user's meets matplotlib's markup."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from steadytrain.commands.report.runs import RecordedRun

# Okabe and Ito's colours, which colour-blind readers can tell apart.
RUN_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
MOST_POINTS = 1000
TREND_POINTS = 50


def draw_chart(runs: Sequence[RecordedRun], column: str) -> bytes:
    """Draw one column of all runs as SVG."""
    figure = Figure(figsize=(5.6, 2.7), layout="constrained")
    axes = figure.subplots()
    for run, colour in zip(runs, RUN_COLOURS, strict=False):
        if not (curve := run.curves.get(column)):
            continue
        points = np.array(sorted(curve.items()))
        if column.startswith("eval_") or len(points) == 1:
            axes.plot(*_averaged(points, MOST_POINTS).T, color=colour, marker="o", markersize=3)
        elif column in ("loss", "grad_norm") and len(points) > 2 * TREND_POINTS:
            axes.plot(*_averaged(points, MOST_POINTS).T, color=colour, alpha=0.25, linewidth=0.7)
            axes.plot(*_averaged(points, TREND_POINTS).T, color=colour)
        else:
            axes.plot(*_averaged(points, MOST_POINTS).T, color=colour)
        if run.best_step is not None:
            axes.axvline(run.best_step, color=colour, linestyle=":", linewidth=1)
            if column == "eval_loss" and run.best_step in curve:
                _mark_best(axes, run.best_step, curve[run.best_step], colour, "lowest" if run.ties else "best")
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axes.margins(y=0.12)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(drawn := io.BytesIO(), format="svg")
    return drawn.getvalue()


def _mark_best(axes: Axes, step: int, loss: float, colour: str, word: str) -> None:
    axes.plot(step, loss, marker="*", markersize=15, color=colour, markeredgecolor="white")
    axes.annotate(f"{word}: {step:,}", (step, loss), xytext=(7, -12), textcoords="offset points", color=colour)


def _averaged(points: np.ndarray, most: int) -> np.ndarray:
    return np.array([part.mean(axis=0) for part in np.array_split(points, min(most, len(points)))])
