"""End a dry run with a forecast of memory."""

import copy
import functools
import os
from collections.abc import Callable
from typing import TypeVar

from steadytrain.core.console import is_first_rank, warn
from steadytrain.diffusion.options import ImageOptions

ForecastOptions = TypeVar("ForecastOptions", bound=ImageOptions)


def with_memory_forecast(main: Callable[[ForecastOptions], None]) -> Callable[[ForecastOptions], None]:
    """Return a `main` for `run_script` that, with --dry_run, also simulates this one in another process."""

    @functools.wraps(main)
    def forecasting(options: ForecastOptions) -> None:
        as_given = copy.copy(options)
        main(options)
        if not (options.dry_run and is_first_rank()):
            return
        if os.name != "posix":
            warn("Memory cannot be forecast on Windows, where a script's writes cannot be thrown away. Use WSL.")
            return
        from steadytrain.diffusion.forecast.report import print_forecast  # a run that trains needs none of it

        print_forecast(main, as_given)

    return forecasting
