"""Cuts the ties that a forked copy still has to the job, and stops data code changing anything.

A fork shares more than it seems to: the position in every open file, every pipe and socket, and
memory that was mapped as shared, such as a `multiprocessing.Value`.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import faulthandler
import gc
import mmap
import os
import platform
import signal
import stat
import struct
import sys
import threading
from typing import Any

import torch

from ..files.caches import is_regenerated
from ..files.interception import located, stop_watching

MOST_COPIED_BYTES = 1 << 28  # of shared memory that has no file to map again
_MAP_FIXED = 0x10
_CHANGES = frozenset(
    """os.remove os.rmdir os.mkdir os.rename os.link os.symlink os.truncate os.chmod os.utime
    shutil.rmtree""".split()
)
_REACHES_OUT = frozenset(("socket.connect", "socket.sendto"))
_STARTS_A_PROGRAM = frozenset(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"))
# Landlock's three calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PR_SET_NO_NEW_PRIVS = 444, 445, 446, 38
_WRITE_MAKE_REMOVE, _TRUNCATE = 0b1_1111_1111_0010, 1 << 14
_WRITE_FILE = 0b10
_SOCKET_CALL, _PR_SET_SECCOMP, _FILTER = {"x86_64": 41, "aarch64": 198}, 22, 2


def detach_from_job(keep: int, may_write: bool) -> None:
    """For a process that was just forked. `keep` is the descriptor by which it answers."""
    gc.freeze()  # or the job's garbage would be finalised here too, temporary folders included
    faulthandler.disable()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # such as one that saves a checkpoint
            signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(1)
    files = open_files()
    with contextlib.suppress(OSError):
        _unshare_memory({(facts.st_dev, facts.st_ino): each for each, facts in files.items()})
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor, facts in files.items():
        is_device = stat.S_ISCHR(facts.st_mode) and not os.isatty(descriptor)
        if descriptor <= 2 or not (
            descriptor == keep or is_device or reopen(descriptor, facts, may_write)
        ):
            os.dup2(nothing, descriptor)


def open_files() -> dict[int, os.stat_result]:
    found = {}
    for name in os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd"):
        with contextlib.suppress(OSError):  # the listing's own
            found[int(name)] = os.fstat(int(name))
    return found


def reopen(descriptor: int, facts: os.stat_result, may_write: bool) -> bool:
    """Open a file afresh, with a position of its own. False if it cannot be read."""
    if sys.platform == "win32" or not (stat.S_ISREG(facts.st_mode) or stat.S_ISDIR(facts.st_mode)):
        return False
    import fcntl

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    if flags & os.O_WRONLY:
        return False
    try:
        path = f"/proc/self/fd/{descriptor}"
        if hasattr(fcntl, "F_GETPATH"):  # macOS
            path = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        own = os.open(path, flags if may_write else os.O_RDONLY)
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    except OSError:
        return False
    os.dup2(own, descriptor)
    os.close(own)
    return True


def _unshare_memory(descriptors: dict[tuple[int, int], int]) -> None:
    """Map each shared region again as a private one. One too large to copy becomes read-only."""
    libc, room = ctypes.CDLL(None), MOST_COPIED_BYTES
    libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
    libc.mprotect.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    with open("/proc/self/maps", "rb") as maps:
        shared = [line.split(None, 5) for line in maps if b" rw-s " in line]
    for span, _, offset, device, inode, *name in shared:
        if (
            name
            and name[0].startswith(b"/dev/")
            and not name[0].startswith((b"/dev/shm", b"/dev/z"))
        ):
            continue  # a driver's
        start, end = (int(each, 16) for each in span.split(b"-"))
        file = os.makedev(*(int(each, 16) for each in device.split(b":"))), int(inode)
        size, access = end - start, mmap.PROT_READ | mmap.PROT_WRITE
        private = mmap.MAP_PRIVATE | _MAP_FIXED
        if file in descriptors:
            libc.mmap(start, size, access, private, descriptors[file], int(offset, 16))
        elif size <= room:
            room, content = room - size, _memory_at(start, size)
            libc.mmap(start, size, access, private | mmap.MAP_ANONYMOUS, -1, 0)
            ctypes.memmove(start, content, len(content))
        else:
            libc.mprotect(start, size, mmap.PROT_READ)


def _memory_at(start: int, size: int) -> bytes:
    """Through the kernel, since touching a mapping past its file's end would be fatal."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, start)


def refuse_changes(on_every_thread: bool) -> None:
    """From now on no file can be changed, and no server asked, which may hand out a row once."""
    stop_watching()
    thread, is_locked = threading.current_thread(), _lock_file_system()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            is_change = arguments[2] & (os.O_WRONLY | os.O_RDWR) and type(arguments[0]) is not int
        else:
            is_change = event in _CHANGES
        if is_change:
            is_change = not is_regenerated(located(arguments[0], None, follow=False) or "/dev/")
        is_unseen = event in _REACHES_OUT or (event in _STARTS_A_PROGRAM and not is_locked)
        if (is_change or is_unseen) and (on_every_thread or threading.current_thread() is thread):
            raise PermissionError(
                errno.EPERM, f"cudatriage lets no sample's second load do {event}"
            )

    sys.addaudithook(audit)


def seal() -> bool:
    """Refuse every write, native ones too, sockets and other programs. False where Linux cannot.

    Code that runs on changed data must not save its results anywhere, not even in /dev/shm.
    """

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _STARTS_A_PROGRAM or event in ("os.kill", "os.killpg"):
            raise PermissionError(errno.EPERM, f"cudatriage lets no trial of the data do {event}")

    sys.addaudithook(audit)
    return _lock_file_system(os.devnull) and _refuse_sockets()


def _refuse_sockets() -> bool:
    """Have Linux refuse new sockets, as a database's native driver would make one."""
    number = _SOCKET_CALL.get(platform.machine())
    # Load the call's number, and if it is that one, fail with EPERM. Otherwise allow it.
    program = [
        (0x20, 0, 0, 0),
        (0x15, 0, 1, number or 0),
        (6, 0, 0, 0x50001),
        (6, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    whole = struct.pack("HP", len(program), ctypes.addressof(code))
    return bool(number) and ctypes.CDLL(None).prctl(_PR_SET_SECCOMP, _FILTER, whole, 0, 0) == 0


def _lock_file_system(allowed: str = "/dev") -> bool:
    """Have Linux refuse this thread's writes outside `allowed`, and its children's."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, 0, 1)
    rights = _WRITE_MAKE_REMOVE | (_TRUNCATE if version >= 3 else 0)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    if rules < 0:
        return False
    devices = os.open(allowed, os.O_RDONLY)
    rights &= -1 if os.path.isdir(allowed) else _WRITE_FILE | _TRUNCATE
    libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, devices), 0)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    is_locked = bool(libc.syscall(_RESTRICT_SELF, rules, 0) == 0)
    os.close(devices)
    os.close(rules)
    return is_locked
