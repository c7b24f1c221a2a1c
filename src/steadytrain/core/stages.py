"""Label the stages of a run, so that a native crash or a lack of memory says where it struck."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

StageArguments = ParamSpec("StageArguments")
StageResult = TypeVar("StageResult")
OUT_OF_MEMORY_PHRASES = (
    *("can't allocate memory", "not enough memory", "out of memory"),
    *("_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED"),  # cuBLAS and cuDNN also allocate for themselves
)


def stage(name: str) -> Callable[[Callable[StageArguments, StageResult]], Callable[StageArguments, StageResult]]:
    """Decorate a function so that stack dumps show a frame called `<stage: name>` around it.

    After SIGSEGV no Python code can run, but faulthandler still prints the names of the frames.
    """

    def decorate(function: Callable[StageArguments, StageResult]) -> Callable[StageArguments, StageResult]:
        @functools.wraps(function)
        def staged(*args: StageArguments.args, **kwargs: StageArguments.kwargs) -> StageResult:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                vars(error).setdefault("stage", name)  # the innermost stage is the most telling
                raise

        staged.__code__ = staged.__code__.replace(co_name=f"<stage: {name}>")  # type: ignore[attr-defined]
        return staged

    return decorate


def stage_of(error: BaseException) -> str:
    """Return ' during <stage>' for an error that passed through a stage, or nothing."""
    return f" during {vars(error)['stage']}" if "stage" in vars(error) else ""


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a failed allocation. torch's OutOfMemoryError is a RuntimeError, and on a CPU it raises a plain one."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"  # by name, so that reading options needs no torch
        or (isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in OUT_OF_MEMORY_PHRASES))
    )
