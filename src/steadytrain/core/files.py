"""Check paths, and write and remove files so that a kill or a power cut leaves the old state or the new."""

import contextlib
import errno
import functools
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock
import xxhash

from steadytrain.core.console import warn
from steadytrain.core.errors import InputError

_NOT_SUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)  # what some mounted drives answer
_PATH_QUOTES = "\"'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"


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


@contextlib.contextmanager
def writing_folder(destination: Path, staging: Path | None = None) -> Iterator[Path]:
    """Give an empty folder to fill, which takes the name `destination` only when it is whole and on the disk.

    A caller that holds a lock names the `staging` folder, so that what a killed process left there is cleared.
    """
    staging = staging or destination.with_name(f".{uuid.uuid4().hex}.partial")
    remove_tree(staging)
    try:
        staging.mkdir(parents=True)
        yield staging
        for written in [*staging.rglob("*"), staging]:
            flush_to_disk(written)
        if destination.is_dir():
            destination.rmdir()  # which refuses a folder that holds anything
        staging.rename(destination)
        flush_to_disk(destination.parent)
    finally:
        remove_tree(staging)


@contextlib.contextmanager
def private_files() -> Iterator[None]:
    """Make the files and folders that are created meanwhile, by any library, for their owner alone."""
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


def make_private(folder: Path) -> None:
    """Create a folder for its owner alone, or close an existing one to others. Whoever writes there reports trouble."""
    with contextlib.suppress(OSError):  # such as a drive without modes, or another user's folder
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if (mode := folder.stat().st_mode) & 0o077:
            folder.chmod(mode & ~0o077)


def flush_to_disk(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is really stored."""
    if path.is_dir() and os.name == "nt":  # Windows cannot open folders, and journals their changes anyway
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise
        _warn_of_drive("A drive in use cannot confirm its writes (fsync). A power cut could cost its newest files.")
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def file_lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Keep other processes out, where the drive can. Raises TimeoutError. A process that dies frees its lock."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path, timeout=timeout))
        except OSError as error:
            if error.errno not in (*_NOT_SUPPORTED, errno.ENOLCK):
                raise
            _warn_of_drive(
                f"The drive of {path.parent} has no file locks, so make sure that no other run writes there."
            )
        yield


@functools.cache
def _warn_of_drive(message: str) -> None:
    warn(message)


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def stamp_of_files(paths: Iterable[str | bytes], other_facts: str) -> str:
    """Key files by place, size and times, as reading them would delay every start.

    The times include the last change of status, which no copy, rename or `touch` can set back. Prepared speech is
    stored under this digest, so it must not change.
    """
    digest = xxhash.xxh3_128(other_facts.encode(errors="replace"))
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 - there may be millions
            digest.update(f"{path!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
        except (OSError, ValueError):
            digest.update(f"{path!r} absent".encode())
    return digest.hexdigest()


def real_path(path: Path) -> Path:
    """Like `Path.resolve`, which before Python 3.13 raises for a link that leads to itself."""
    return Path(os.path.realpath(path))


def is_lfs_pointer(start: bytes) -> bool:
    """Tell from a file's first bytes that Git LFS has not fetched its content."""
    return start.startswith(b"version https://git-lfs")


def is_hub_name(name: str) -> bool:
    """Tell whether a name has the form `repository` or `owner/repository`."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII))


def sampled_checksum(file: BinaryIO, blocks: int = 2, block_size: int = 1 << 16) -> str:
    """Digest a file's size and evenly spaced blocks of it, which for a small file is all of it."""
    size = file.seek(0, os.SEEK_END)
    digest = xxhash.xxh3_64(str(size).encode())
    for start in range(0, size, max(block_size, -(-size // blocks))):
        file.seek(start)
        digest.update(file.read(block_size))
    return digest.hexdigest()


def remove_tree(path: Path) -> None:
    """Remove a folder if it is there. A link is removed, and what it points to is left alone."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def existing_folder(path: str, flag: str) -> Path:
    """Check a folder given on the command line."""
    folder = os.path.expanduser(path)  # noqa: PTH111 - unlike Path, os.path never raises for an impossible name
    if os.path.isdir(folder):  # noqa: PTH112
        return Path(folder)
    if not path:
        raise InputError(f"{flag} is empty. If it comes from a shell variable, that variable is not set.")
    if os.path.exists(folder):  # noqa: PTH110
        raise InputError(f"{flag}: {path} is a file. Give the folder that holds the data.")
    if any(quote in path for quote in _PATH_QUOTES):
        pointers = "".join("^" if character in _PATH_QUOTES else " " for character in path).rstrip()
        raise InputError(
            f"{flag}: there is no such folder, and the path contains a quotation mark:\n    {path}\n    {pointers}\n"
            "A shell removes only straight quotes in pairs; curly ones come from copying. Retype or remove the marks."
        )
    whole = Path(folder).absolute()
    raise InputError(f"{flag}: the folder {path} does not exist{'' if str(whole) == path else f' ({whole})'}.")
