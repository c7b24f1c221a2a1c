"""Send this process's file operations through an `Overlay`."""

from __future__ import annotations

import builtins
import contextlib
import functools
import glob
import io
import os
import pathlib
import posix
import stat
from collections.abc import Callable, Iterator
from typing import Any

from steadytrain.isolation.overlay import Overlay
from steadytrain.isolation.patching import ImportHooks

READING_CALLS = ("stat", "lstat", "access", "readlink", "statvfs", "chdir", "listxattr", "getxattr")
WRITING_CALLS = ("mkdir", "mkfifo", "chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
CALLS_ON_LINKS = ("lstat", "readlink", "mkdir", "mkfifo")
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Compiled code opens these files itself. Each row has the path's position and keyword, and whether it is written.
NATIVE_CALLS = {
    "torch:save": (1, "f", True),
    "torch.serialization:_open_zipfile_writer": (0, "name_or_buffer", True),  # after `from torch import save`
    "torch:load": (0, "f", False),
    "torch.jit:ScriptModule.save": (1, "f", True),
    "torch.jit:RecursiveScriptModule.save": (1, "f", True),
    "torch.jit:load": (0, "f", False),
    "safetensors:safe_open": (0, "filename", False),
    "safetensors.torch:safe_open": (0, "filename", False),
    "safetensors.torch:serialize_file": (1, "filename", True),
    "safetensors.numpy:serialize_file": (1, "filename", True),
    "tokenizers:Tokenizer.save": (1, "path", True),
    "tokenizers:Tokenizer.from_file": (0, "path", False),
    "sentencepiece:SentencePieceProcessor.LoadFromFile": (1, "arg", False),
    "pyarrow:memory_map": (0, "path", False),
    "pyarrow:input_stream": (0, "source", False),
    "pyarrow.ipc:RecordBatchStreamWriter.__init__": (1, "sink", True),
    "pyarrow.ipc:RecordBatchFileWriter.__init__": (1, "sink", True),
    "pyarrow.parquet:ParquetWriter.__init__": (1, "where", True),
    "pyarrow.parquet:ParquetFile.__init__": (1, "source", False),
    "pyarrow.parquet:read_table": (0, "source", False),
    "soundfile:write": (0, "file", True),
    "soundfile:SoundFile.__init__": (1, "file", False),
    "cv2:imwrite": (0, "filename", True),
    "cv2:imread": (0, "filename", False),
    "sqlite3:connect": (0, "database", True),
}


def redirect_files(overlay: Overlay, imports: ImportHooks) -> None:
    calls = FileCalls(overlay)
    replacements: dict[str, Callable[..., Any]] = {
        name: functools.partial(calls.on_path, name) for name in READING_CALLS + WRITING_CALLS if hasattr(os, name)
    }
    for name in ("open", "listdir", "scandir", "link", "symlink", "rename", "unlink", "rmdir"):
        replacements[name] = getattr(calls, name)
    replacements.update(replace=calls.rename, remove=calls.unlink, getcwd=overlay.working_folder)
    for name, function in replacements.items():
        replacement = BuiltIn("os", name, function)
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            able.update([replacement] if getattr(os, name) in able else [])
        setattr(os, name, replacement)
    for module in (builtins, io):
        vars(module)["open"] = BuiltIn(module.__name__, "open", functools.partial(_open_through_os, module.open))
    for name, alias in (("bz2", "_builtin_open"), ("tarfile", "bltn_open")):  # they keep the one that they first saw
        imports.after(name, lambda module, alias=alias: setattr(module, alias, open))  # type: ignore[misc]
    # So do Path up to Python 3.10, and its glob in 3.13.
    for keeper in filter(None, (vars(pathlib).get("_NormalAccessor"), vars(glob).get("_StringGlobber"))):
        for name in list(vars(keeper)):
            if isinstance(kept := getattr(keeper, name), type(len)) and kept.__name__ in replacements:
                setattr(keeper, name, getattr(os if kept.__module__ == "posix" else io, kept.__name__))
    for target, where in NATIVE_CALLS.items():
        imports.intercept(target, functools.partial(calls.native, *where))
    imports.intercept("h5py:File.__init__", calls.hdf5_file)


class BuiltIn:
    """Like what it replaces, and unlike a Python function, it does not become a method and is pickled by name."""

    def __init__(self, module: str, name: str, function: Callable[..., Any]) -> None:
        self.__module__, self._function = module, function
        self.__name__ = self.__qualname__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


def _open_through_os(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs["opener"] = kwargs.get("opener") or functools.partial(os.open, mode=0o666)
    return original(*args, **kwargs)


class FileCalls:
    """The functions of `os`, with its own parameter names."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._opened: dict[int, str] = {}  # shutil.rmtree works relative to descriptors

    def on_path(self, name: str, /, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        if path and not isinstance(path, int):
            follow = kwargs.get("follow_symlinks", name not in CALLS_ON_LINKS)
            path = self._real(self._whole(path, dir_fd), name in WRITING_CALLS, follow)
        return getattr(posix, name)(path, *args, **kwargs)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        whole, follow = self._whole(path, dir_fd), not flags & os.O_NOFOLLOW
        place = self._overlay.resolve(whole, follow)
        real = self._overlay.writable(whole, follow, not flags & os.O_TRUNC) if flags & WRITING_FLAGS else place.real
        descriptor = posix.open(real if whole else "", flags, mode)
        self._opened[descriptor] = place.seen
        return descriptor

    def listdir(self, path: Any = None) -> list[Any]:
        names = self._overlay.names(self._whole("." if path is None else path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = None) -> Listing:
        path = "." if path is None else path
        shown, whole = "" if isinstance(path, int) else os.fspath(path), self._whole(path)
        return Listing(Entry(shown, whole, name) for name in self.listdir(path))

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._whole(path, dir_fd), is_folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._whole(path, dir_fd), is_folder=True)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        self._overlay.rename(self._whole(src, src_dir_fd), self._whole(dst, dst_dir_fd))

    def link(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **kwargs: Any) -> None:
        source = self._overlay.writable(self._whole(src, src_dir_fd))  # a link to the original would write through
        posix.link(source, self._overlay.writable(self._whole(dst, dst_dir_fd), follow=False), **kwargs)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        posix.symlink(src, self._overlay.writable(self._whole(dst, dir_fd), follow=False))

    def native(self, position: int, keyword: str, writes: bool, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        def moved(path: Any) -> Any:
            is_path = isinstance(path, (str, os.PathLike)) and path not in ("", ":memory:") and "://" not in str(path)
            return self._real(self._whole(path), writes) if is_path else path

        if position < len(args):
            args = (*args[:position], moved(args[position]), *args[position + 1 :])
        return original(*args, **{key: moved(value) if key == keyword else value for key, value in kwargs.items()})

    def hdf5_file(self, original: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        self.native(1, "name", mode != "r", original, file, name, mode, *args, **kwargs)

    def _whole(self, path: Any, dir_fd: int | None = None) -> str:
        if isinstance(path, int):
            return self._opened[path]
        return os.path.join("" if dir_fd is None else self._opened[dir_fd], os.fsdecode(path))  # noqa: PTH118

    def _real(self, path: str, writes: bool, follow: bool = True) -> str:
        return self._overlay.writable(path, follow) if writes else self._overlay.resolve(path, follow).real


class Entry:
    """Stands in for `os.DirEntry`, which only `os.scandir` can make."""

    def __init__(self, shown_folder: Any, folder: str, name: Any) -> None:
        self.name, self.path = name, os.path.join(shown_folder, name)  # noqa: PTH118
        self._whole = f"{folder}/{os.fsdecode(name)}"

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)  # noqa: PTH116

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_IFLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: int, follow_symlinks: bool) -> bool:
        with contextlib.suppress(OSError):
            return stat.S_IFMT(self.stat(follow_symlinks=follow_symlinks).st_mode) == kind
        return False


class Listing(contextlib.AbstractContextManager):
    def __init__(self, entries: Iterator[Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
