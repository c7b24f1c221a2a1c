"""What `accelerate launch` or torchrun has put in the environment. It is known before torch is imported."""

import os


def launcher_uses(feature: str) -> bool:
    """Read one of accelerate's switches, such as DEEPSPEED, FSDP or CPU."""
    return os.environ.get(f"ACCELERATE_USE_{feature}", "").lower() in ("true", "1")


def launcher_precision() -> str | None:
    return os.environ.get("ACCELERATE_MIXED_PRECISION")


def launcher_compiles() -> bool:
    return os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"


def process_rank() -> int:
    return int(os.environ.get("RANK", "0"))


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_process_count() -> int:
    """Count the processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", process_count()))
