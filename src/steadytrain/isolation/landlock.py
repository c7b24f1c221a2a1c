"""Have Linux refuse the writes that pass the overlay by: those of other programs and of unknown compiled code."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

# From linux/landlock.h and linux/prctl.h. The system calls have these numbers on every architecture.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION, PATH_BENEATH, SET_NO_NEW_PRIVS = 1, 1, 38
WRITE_FILE, REMOVE_AND_MAKE, REFER, TRUNCATE = 1 << 1, 0b111111111 << 4, 1 << 13, 1 << 14


def landlock_version() -> int:
    """Return 0 where it cannot be used. Version 1 would forbid every move between two folders."""
    version = ctypes.CDLL(None).syscall(CREATE_RULESET, None, 0, ASK_VERSION) if sys.platform == "linux" else 0
    return version if version >= 2 else 0


def allow_writing_only_in(folders: Iterable[str]) -> None:
    """This binds the calling thread, and the threads and programs that it starts from now on."""
    if not (version := landlock_version()):
        return
    rights = WRITE_FILE | REMOVE_AND_MAKE | REFER | (TRUNCATE if version >= 3 else 0)
    ruleset = _call("syscall", CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        _call("syscall", ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    _call("prctl", SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(function: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), function)(*words)) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
