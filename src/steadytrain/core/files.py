"""Writing and removing files so that a kill or a power cut leaves the old state or the new, never a mixture."""

import os
import shutil
import uuid
from pathlib import Path

import xxhash


def write_atomically(path: Path, data: bytes, durable: bool = True) -> None:
    """Replace a file in one move. `durable` also waits for the disk."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.write_bytes(data)
        if durable:
            flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is really stored."""
    if path.is_dir() and os.name == "nt":  # Windows cannot open folders, and journals their changes anyway
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def remove_tree(path: Path) -> None:
    """Remove a folder if it is there. A link is removed, and what it points to is left alone."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
