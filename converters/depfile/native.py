"""This module sees the files that a process tree opens, from C and Rust too. It keeps to Python 3.7.

The process gives itself a seccomp filter, by which Linux 5.5 and later tell its parent of each `open` and
wait for leave to go on. That needs no privilege and no compiler, and blocks nothing.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import fcntl
import os
import re
import select
import socket
import struct
import sys
from typing import Callable, Iterator

# The audit architecture, then the numbers of seccomp, openat and open.
_MACHINES = {"x86_64": (0xC000003E, 317, 257, 2), "aarch64": (0xC00000B7, 277, 56, 56)}
_LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _NOTIFY = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
_NO_NEW_PRIVS, _SET_FILTER, _NEW_LISTENER, _SPEC_ALLOW, _CONTINUE = 38, 1, 8, 4, 1
_RECEIVE, _SEND, _AT_FDCWD = 0xC0502100, 0xC0182101, -100
_NOTICE = struct.Struct("QIIiIQ6Q")


def report_opens(channel: socket.socket) -> bool:
    """In the child. False where the system does not allow it."""
    system = os.uname()
    release = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if sys.platform != "linux" or system.machine not in _MACHINES or release < (5, 5):
        return False
    if channel.recv(1) != b"y":
        return False
    architecture, seccomp, openat, open_ = _MACHINES[system.machine]
    program = [
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, 3, architecture),
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 2, 0, openat),
        (_JUMP_IF_EQUAL, 1, 0, open_),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    libc, word = ctypes.CDLL(None), ctypes.c_long
    libc.prctl(_NO_NEW_PRIVS, word(1), word(0), word(0), word(0))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    listener = libc.syscall(word(seccomp), word(_SET_FILTER), word(_NEW_LISTENER | _SPEC_ALLOW), described)
    if listener < 0:
        return False
    channel.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [listener]))])
    os.close(listener)
    return True


def opens(channel: socket.socket, pid: int, running: Callable[[], bool]) -> Iterator[tuple[str, str, int]]:
    """In the parent, before each open: the folder, the path as given, and the flags."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        channel.send(b"y")
        listeners = socket.recv_fds(channel, 1, 1)[1]
    except OSError:
        return
    finally:
        channel.close()
    for listener in listeners:
        waiting = select.poll()
        waiting.register(listener, select.POLLIN)
        try:
            while running():
                if any(events & select.POLLIN for _, events in waiting.poll(50)):
                    yield from _one_open(listener)
        finally:
            os.close(listener)


def _one_open(listener: int) -> Iterator[tuple[str, str, int]]:
    notice = bytearray(_NOTICE.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, notice)
    except OSError:  # a signal interrupted the call
        return
    token, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
    is_openat = number == _MACHINES[os.uname().machine][2]
    at, address, flags = arguments[:3] if is_openat else (_AT_FDCWD, *arguments[:2])
    at = ctypes.c_int(at).value
    with contextlib.suppress(OSError, OverflowError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        path = os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])
        base = f"/proc/{pid}/cwd" if at == _AT_FDCWD else f"/proc/{pid}/fd/{at}"
        if not flags & os.O_DIRECTORY:
            yield "/" if path.startswith("/") else os.readlink(base), path, flags
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", token, 0, 0, _CONTINUE))


def may_read(flags: int) -> bool:
    return not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)


def may_write(flags: int) -> bool:
    return bool(flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT))
