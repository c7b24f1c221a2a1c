"""Keep the programs that the script starts off the network, since their uploads cannot be told from downloads."""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from steadytrain.isolation.notes import note
from steadytrain.isolation.patching import intercept

# From linux/prctl.h, linux/seccomp.h and linux/filter.h.
SET_SECCOMP, SET_NO_NEW_PRIVS, FILTER_MODE = 22, 38, 2
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
CALL_NUMBER, FIRST_ARGUMENT, ALLOW, FAIL_WITH = 0, 16, 0x7FFF0000, 0x50000
SOCKET_CALLS = {"x86_64": 41, "aarch64": 198, "ppc64le": 326}


def keep_programs_offline() -> None:
    """multiprocessing starts its workers by another route. They are isolated as the script is."""
    intercept(subprocess.Popen, "__init__", _start)
    for name in ("system", "posix_spawn", "posix_spawnp", "execv", "execve"):
        intercept(os, name, _start)


def _start(start: Any, *args: Any, **kwargs: Any) -> Any:
    """A filter binds one thread for good, and all that it starts. So each program is started by a new thread."""
    program = _name_of(next((item for item in args if not isinstance(item, subprocess.Popen)), kwargs.get("args")))
    with ThreadPoolExecutor(1) as thread:
        if not thread.submit(_forbid_network).result():
            note(f"{program} is not started, because this system cannot keep it from uploading.")
            raise PermissionError(errno.EACCES, "A check starts no other program on this system", program)
        if program != "uname":  # importing torch starts it
            note(f"{program} runs without a network, so that it uploads nothing.")
        return thread.submit(start, *args, **kwargs).result()


def _name_of(command: Any) -> str:
    """The other words may hold a token."""
    first = command[0] if isinstance(command, (list, tuple)) and command else command
    words = os.fsdecode(first or "").split()
    return next((word.rpartition("/")[2] for word in words if "=" not in word), "A program")


def _forbid_network() -> bool:
    if sys.platform != "linux" or os.uname().machine not in SOCKET_CALLS:
        return False
    rules = [  # each has the operation, how many rules to skip if true and if false, and the operand
        (LOAD, 0, 0, CALL_NUMBER),
        (JUMP_IF_EQUAL, 0, 4, SOCKET_CALLS[os.uname().machine]),
        (LOAD, 0, 0, FIRST_ARGUMENT),
        (JUMP_IF_EQUAL, 1, 0, socket.AF_INET),
        (JUMP_IF_EQUAL, 0, 1, socket.AF_INET6),
        (RETURN, 0, 0, FAIL_WITH | errno.ENETDOWN),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program, word = struct.pack("HP", len(rules), ctypes.addressof(code)), ctypes.c_long
    prctl = ctypes.CDLL(None).prctl
    prctl(SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0))
    return prctl(SET_SECCOMP, word(FILTER_MODE), program, word(0), word(0)) == 0
