"""A view of the file system in which every change goes to a scratch folder.

The kernel's overlay mounts would need privileges that containers lack. All state is on disk, so that loader workers
share it. Calls go to `posix`, because the functions in `os` lead back here.
"""

from __future__ import annotations

import errno
import hashlib
import io
import os
import posix
import shutil
import stat
from collections.abc import Iterable
from typing import NamedTuple

MOST_LINKS = 40  # as in Linux
SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")


class Resolved(NamedTuple):
    seen: str  # the absolute path as the script knows it, without links
    real: str  # where it is, or would be, on disk
    is_hidden: bool = False  # whether the script has removed the user's original, or a folder above it
    is_direct: bool = False  # whether changes are made in place


class Overlay:
    def __init__(self, scratch: str, direct: Iterable[str]) -> None:
        """Changes in the `direct` folders are made in place."""
        self.direct = {os.path.realpath(folder) for folder in (scratch, *direct, *SYSTEM_FOLDERS)}
        self._changed, self._removed = f"{scratch}/changed", f"{scratch}/removed"
        for folder in (self._changed, self._removed):
            if not _mode(folder):
                posix.mkdir(folder)

    def working_folder(self) -> str:
        folder = posix.getcwd()
        return folder[len(self._changed) :] if folder.startswith(self._changed) else folder

    def resolve(self, path: str, follow: bool = True) -> Resolved:
        """Walk the path name by name, as a link on either side may lead to the other."""
        left = (path if path.startswith("/") else f"{self.working_folder()}/{path}").split("/")[::-1]
        trail, links = [Resolved("", "/")], 0
        while left:
            name = left.pop()
            if name in ("", ".", ".."):
                trail = trail[:-1] if name == ".." and len(trail) > 1 else trail
                continue
            seen = f"{trail[-1].seen}/{name}"
            if seen in self.direct and ".." not in left and (seen, left[-1:]) != ("/dev", ["shm"]):
                seen = "/".join([seen, *reversed(left)])
                return Resolved(seen, seen, is_direct=True)
            here = self._locate(seen, trail[-1].is_hidden)
            if not ((left or follow) and stat.S_ISLNK(_mode(here.real))):
                trail.append(here)
                continue
            if (links := links + 1) > MOST_LINKS:
                raise _failure(errno.ELOOP, path)
            target = posix.readlink(here.real)
            trail = trail[:1] if target.startswith("/") else trail
            left += target.split("/")[::-1]
        return trail[-1]

    def writable(self, path: str, follow: bool = True, with_content: bool = True) -> str:
        """Return where to change or create `path`, after copying the user's original there."""
        place = self.resolve(path, follow)
        mode = _mode(place.real)
        if place.is_direct:
            return place.real
        copy = self._changed + place.seen
        # Missing parents are made too: the script may have left them to `mkdir -p`, which cannot write.
        os.makedirs(copy.rpartition("/")[0], exist_ok=True)  # noqa: PTH103
        if not mode or _mode(copy):
            return copy
        if stat.S_ISDIR(mode):
            posix.mkdir(copy)
        elif stat.S_ISLNK(mode):
            posix.symlink(posix.readlink(place.real), copy)
        elif not (with_content and stat.S_ISREG(mode)):
            io.FileIO(copy, "w").close()
        else:
            with io.FileIO(place.real) as source, io.FileIO(copy, "w") as destination:
                shutil.copyfileobj(source, destination)
            original = posix.stat(place.real)
            posix.utime(copy, ns=(original.st_atime_ns, original.st_mtime_ns))
        return copy

    def names(self, path: str) -> list[str]:
        place = self.resolve(path)
        names, copy = posix.listdir(place.real), self._changed + place.seen
        if place.is_direct or place.real == copy or not _mode(copy):
            return names
        kept = [name for name in names if not _mode(self._removal_mark(f"{place.seen}/{name}"))]
        return list(dict.fromkeys(kept + posix.listdir(copy)))

    def remove(self, path: str, is_folder: bool) -> None:
        place = self.resolve(path, follow=False)
        if not _mode(place.real):
            raise _failure(errno.ENOENT, path)
        if is_folder and self.names(path):
            raise _failure(errno.ENOTEMPTY, path)
        (posix.rmdir if is_folder else posix.unlink)(self.writable(path, follow=False, with_content=False))
        self._hide(place)

    def rename(self, source: str, destination: str) -> None:
        old, new = self.resolve(source, follow=False), self.resolve(destination, follow=False)
        if not _mode(old.real):
            raise _failure(errno.ENOENT, source)
        if old.seen == new.seen:
            return
        if stat.S_ISDIR(_mode(old.real)) and _mode(new.real) and not stat.S_ISDIR(_mode(new.real)):
            raise _failure(errno.ENOTDIR, destination)
        if stat.S_ISDIR(_mode(new.real)) and self.names(destination):
            raise _failure(errno.ENOTEMPTY, destination)
        posix.rename(self._copy_tree(old.seen), self.writable(destination, follow=False, with_content=False))
        self._hide(old)
        self._hide(new)

    def _locate(self, seen: str, is_hidden: bool) -> Resolved:
        copy = self._changed + seen
        is_hidden = is_hidden or bool(_mode(self._removal_mark(seen)))
        is_shared_folder = stat.S_ISDIR(mode := _mode(copy)) and stat.S_ISDIR(_mode(seen))
        return Resolved(seen, copy if is_hidden or (mode and not is_shared_folder) else seen, is_hidden)

    def _copy_tree(self, path: str) -> str:
        copy = self.writable(path, follow=False)
        for name in self.names(path) if stat.S_ISDIR(_mode(copy)) else ():
            self._copy_tree(f"{path}/{name}")
        return copy

    def _hide(self, place: Resolved) -> None:
        if not place.is_direct and _mode(place.seen):
            io.FileIO(self._removal_mark(place.seen), "w").close()

    def _removal_mark(self, seen: str) -> str:
        return f"{self._removed}/{hashlib.sha256(os.fsencode(seen)).hexdigest()}"


def _mode(path: str) -> int:
    """Return the type and permissions of what is at `path`, or 0 if nothing is."""
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)
