"""Print a dry run's forecast of memory, and the flags that fit each card."""

import importlib.util
from collections.abc import Callable
from typing import Any

from steadytrain.core.console import warn
from steadytrain.core.gpu import CARDS_WITHOUT_BF16, best_half_precision
from steadytrain.core.launcher import launcher_compiles, launcher_uses
from steadytrain.core.options.memory import spelled
from steadytrain.core.tracking.reporter import print_table
from steadytrain.diffusion.forecast.process import NoForecast, simulations
from steadytrain.diffusion.forecast.savers import Advice, room_on
from steadytrain.diffusion.forecast.simulation import STEP_STAGE, Forecast
from steadytrain.diffusion.options import ImageOptions

CARD_SIZES = (8, 12, 16, 24, 48)  # as they are sold: in units of 2**30 bytes


def left_out_of_forecast(options: ImageOptions) -> list[str]:
    """Name what the run uses, may lower its peak and is not simulated."""
    compiles = options.compile or launcher_compiles()
    used = {"DeepSpeed": launcher_uses("DEEPSPEED"), "FSDP": launcher_uses("FSDP")}
    return [name for name, is_used in (used | {"compiling": compiles}).items() if is_used]


def print_forecast(main: Callable[[Any], None], options: ImageOptions) -> None:
    try:
        with simulations(main, options) as forecaster:
            print_table({"Memory": describe_forecast(given := forecaster.given())})
            if left_out := left_out_of_forecast(options):
                features = " and ".join(left_out)
                print_table({"": f"This leaves out what {features} would save. The flags below are for a run without."})
            for size in CARD_SIZES:
                print_table({f"{size:>4} GB": _card_row(forecaster.least_costly(room_on(size * 2**30)), options)})
            if best_half_precision() == "bf16" and given.precision != "fp16":
                print_table({"": f"On {CARDS_WITHOUT_BF16}, use fp16 for bf16, which needs far more memory there."})
    except NoForecast as failure:
        warn(f"Memory cannot be forecast: {failure}.")


def describe_forecast(forecast: Forecast) -> str:
    names = ("frozen weights", "trained weights", "optimizer", "activations and gradients")
    parts = ", ".join(f"{name} {_in_gb(size)}" for name, size in zip(names, forecast.step, strict=True))
    stage = max([STEP_STAGE, *forecast.peaks], key=forecast.peaks.__getitem__)
    step = "" if stage == STEP_STAGE else f", for {stage}; a step takes {_in_gb(forecast.peaks[STEP_STAGE])}"
    return f"{_in_gb(forecast.peak)} forecast on a GPU{step} ({parts})"


def _card_row(advice: Advice | None, options: ImageOptions) -> str:
    if advice is None:
        has_all_savers = importlib.util.find_spec("bitsandbytes")
        return "no flags fit" + ("" if has_all_savers else " without bitsandbytes, which nf4 and 8-bit Adam need")
    flags = " ".join(spelled(options.flag(name), value) for name, value in advice.flags.items())
    return f"{flags} ({_in_gb(advice.peak)})" if flags else "fits as it is"


def _in_gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"
