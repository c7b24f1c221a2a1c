"""Tell of memory: in a dry run, before a run on a GPU, and after one has run out."""

import contextlib
import copy
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from steadytrain.core.console import is_first_rank, say, warn
from steadytrain.core.data.cache import cache_key, cache_root
from steadytrain.core.errors import InputError
from steadytrain.core.stages import stage_of
from steadytrain.core.tracking.reporter import print_table
from steadytrain.diffusion.forecast.process import REHEARSAL_MARK, NoForecast, RefusedInRehearsal, rehearsals
from steadytrain.diffusion.forecast.rehearsal import STEP_STAGE, Forecast
from steadytrain.diffusion.forecast.savers import Advice, room_on
from steadytrain.diffusion.options import ImageOptions

CARD_SIZES = (8, 12, 16, 24, 48)  # as they are sold: in units of 2**30 bytes
FORECAST_TOLERANCE = 0.15  # a run is refused only if it would not fit with a forecast this much too high
SECONDS_BEFORE_A_RUN, SECONDS_FOR_ADVICE = 30, 90
BESIDE_MEMORY = ("seed", "output_dir", "resume_from_checkpoint", "learning_rate", "tracker_run_name")
ForecastOptions = TypeVar("ForecastOptions", bound=ImageOptions)


def with_memory_forecast(main: Callable[[ForecastOptions], None]) -> Callable[[ForecastOptions], None]:
    """Return a `main` for `run_script` that forecasts memory, by rehearsing this one in another process."""

    @functools.wraps(main)
    def forecasting(options: ForecastOptions) -> None:
        if REHEARSAL_MARK in os.environ:
            sys.exit(1)  # that process imports the script, which here lacks `if __name__ == "__main__"`
        as_given = copy.copy(options)
        if options.dry_run:
            main(options)
            return print_forecast(main, as_given) if is_first_rank() else None
        card = gpu_memory(options)
        if card and is_first_rank() and not options.no_memory_check and not left_out_of_forecast(options):
            require_room(main, as_given, card)
        try:
            main(options)
        except torch.OutOfMemoryError as error:
            if card and (advice := advice_after_running_out(main, as_given, card)):
                raise InputError(f"out of memory{stage_of(error)}. {advice}\n{error}") from error
            raise

    return forecasting


def gpu_memory(options: ImageOptions) -> int | None:
    """Return the bytes of the card that the run will use, if it uses one."""
    device = torch.device(os.environ.get("ACCELERATE_TORCH_DEVICE", "cuda"))
    if options.forces_cpu or _is_set("ACCELERATE_USE_CPU") or device.type != "cuda" or not torch.cuda.is_available():
        return None
    index = device.index or int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
    return torch.cuda.get_device_properties(index).total_memory


def left_out_of_forecast(options: ImageOptions) -> list[str]:
    """Name what the run uses, may lower its peak and is not rehearsed."""
    compiles = options.compile or os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"
    used = {"DeepSpeed": _is_set("ACCELERATE_USE_DEEPSPEED"), "FSDP": _is_set("ACCELERATE_USE_FSDP")}
    return [name for name, is_used in (used | {"compiling": compiles}).items() if is_used]


def print_forecast(main: Callable[[Any], None], options: ImageOptions) -> None:
    try:
        with rehearsals(main, options) as forecaster:
            print_table({"Memory": describe_forecast(forecaster.given())})
            if left_out := left_out_of_forecast(options):
                features = " and ".join(left_out)
                print_table({"": f"This leaves out what {features} would save. The flags below are for a run without."})
            for size in CARD_SIZES:
                print_table({f"{size:>4} GB": _card_row(forecaster.least_costly(room_on(size * 2**30)), options)})
    except NoForecast as failure:
        warn(f"Memory cannot be forecast: {failure}.")


def describe_forecast(forecast: Forecast) -> str:
    names = ("frozen weights", "trained weights", "optimizer", "activations and gradients")
    parts = ", ".join(f"{name} {_in_gb(size)}" for name, size in zip(names, forecast.step, strict=True))
    stage = max([STEP_STAGE, *forecast.peaks], key=forecast.peaks.__getitem__)
    step = "" if stage == STEP_STAGE else f", for {stage}; a step takes {_in_gb(forecast.peaks[STEP_STAGE])}"
    return f"{_in_gb(forecast.peak)} forecast on a GPU{step} ({parts})"


def require_room(main: Callable[[Any], None], options: ImageOptions, card: int) -> None:
    """Refuse only what is beyond doubt. A run that has been let through once is not held up again."""
    settings = {flag: value for flag, value in options.public_values().items() if flag not in BESIDE_MEMORY}
    key = cache_key(inspect.getfile(main), settings, os.environ.get("ACCELERATE_MIXED_PRECISION"), card)
    if (passed := Path(cache_root(options), "memory-checks", key)).exists():
        return
    say("Checking that the run fits this GPU. --no_memory_check skips this.")
    try:
        with rehearsals(main, options) as forecaster:
            forecast = forecaster.given(SECONDS_BEFORE_A_RUN)
            print_table({"Memory": describe_forecast(forecast)})
            if forecast.unavoidable > card * (1 + FORECAST_TOLERANCE):
                advice = "--dry_run lists flags that save memory."
                with contextlib.suppress(NoForecast):
                    advice = _advice_sentence(forecaster.least_costly(room_on(card), SECONDS_FOR_ADVICE), options)
                raise InputError(
                    f"This run needs about {_in_gb(forecast.unavoidable)}, and the GPU has {_in_gb(card)}. {advice} "
                    "--no_memory_check starts it all the same."
                )
            if forecast.peak > room_on(card):
                warn(f"That may not fit the GPU's {_in_gb(card)}. --dry_run lists flags that save memory.")
    except RefusedInRehearsal:
        return  # to be checked once the input is mended
    except NoForecast as failure:
        say(f"The run starts without a forecast: {failure}.")
    with contextlib.suppress(OSError):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def advice_after_running_out(main: Callable[[Any], None], options: ImageOptions, card: int) -> str | None:
    warn("The GPU is out of memory. Looking for flags that fit it.")
    with contextlib.suppress(NoForecast), rehearsals(main, options) as forecaster:
        # Whatever was forecast, these flags did not fit: another program may hold a part of the card.
        room = min(room_on(card), forecaster.given(SECONDS_FOR_ADVICE).peak * (1 - FORECAST_TOLERANCE))
        if advice := forecaster.least_costly(room, SECONDS_FOR_ADVICE):
            return _advice_sentence(advice, options)
    return None


def spelled_flags(advice: Advice, options: ImageOptions) -> str:
    words = ((options.flag(name), value) for name, value in advice.flags.items())
    return " ".join(flag if value is True else f"{flag} {str(value).lower()}" for flag, value in words)


def _card_row(advice: Advice | None, options: ImageOptions) -> str:
    if advice is None:
        return "no flags fit" + _untried_savers()
    return f"{spelled_flags(advice, options)} ({_in_gb(advice.peak)})" if advice.flags else "fits as it is"


def _advice_sentence(advice: Advice | None, options: ImageOptions) -> str:
    if advice is None:
        return f"No flags make it fit{_untried_savers()}."
    return f"With {spelled_flags(advice, options)} it is forecast to fit, in {_in_gb(advice.peak)}."


def _untried_savers() -> str:
    return "" if importlib.util.find_spec("bitsandbytes") else " without bitsandbytes, which nf4 and 8-bit Adam need"


def _in_gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")
