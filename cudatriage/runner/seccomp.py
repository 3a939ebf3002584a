"""Linux's seccomp notifications: a process waits in a chosen system call until we let it go on."""

import ctypes
import errno
import fcntl
import os
import platform
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_X86_64 = """
    write 1 open 2 writev 20 truncate 76 ftruncate 77 rename 82 mkdir 83 rmdir 84 creat 85 link 86
    unlink 87 symlink 88 chmod 90 fchmod 91 utime 132 utimes 235 openat 257 mkdirat 258
    unlinkat 263 renameat 264 linkat 265 symlinkat 266 fchmodat 268 utimensat 280 renameat2 316
    seccomp 317
"""
_AARCH64 = """
    mkdirat 34 unlinkat 35 symlinkat 36 linkat 37 renameat 38 truncate 45 ftruncate 46 fchmod 52
    fchmodat 53 openat 56 write 64 writev 66 utimensat 88 renameat2 276 seccomp 277
"""
_EVERYWHERE = "io_uring_setup 425 openat2 437 fchmodat2 452"
_MACHINES = {"x86_64": (0xC000003E, _X86_64), "aarch64": (0xC00000B7, _AARCH64)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06  # BPF instructions
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16  # in struct seccomp_data
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_FILTER, _NEW_LISTENER, _UNINTERRUPTED, _KEEP_SPECULATION = 1, 8, 32, 4
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_PR_SET_NO_NEW_PRIVS = 38
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")


class SystemCall(NamedTuple):
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]


class Notifications:
    """Traps calls of the thread that makes this, and of every process that it starts after."""

    def __init__(
        self, trapped: Mapping[str, tuple[int, int] | None], absent: Iterable[str]
    ) -> None:
        """Raises OSError where the system has no such thing.

        `trapped` gives for each call None, or an argument's position and the bits of which it
        must have one. The `absent` calls fail, as on a kernel that lacks them.
        """
        if platform.machine() not in _MACHINES:
            raise OSError(errno.ENOSYS, "its system calls are not known")
        architecture, table = _MACHINES[platform.machine()]
        words = f"{table} {_EVERYWHERE}".split()
        numbers = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        self._names = {number: name for name, number in numbers.items()}
        program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, architecture)]
        program += [(_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, _NUMBER_AT)]
        for name in absent:
            program += [(_IF_EQUAL, 0, 1, numbers[name]), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
        for name in trapped.keys() & numbers.keys():
            verdict = _verdict(trapped[name])
            program += [(_IF_EQUAL, 0, len(verdict), numbers[name]), *verdict]
        self.descriptor = _install(numbers["seccomp"], [*program, (_RETURN, 0, 0, _ALLOW)])

    def receive(self) -> SystemCall:
        """Raises OSError if the caller has died meanwhile."""
        buffer = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(self.descriptor, _RECEIVE, buffer)
        call_id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        return SystemCall(call_id, thread, self._names[number], tuple(arguments))

    def answer(self, call: SystemCall, error: int = 0) -> None:
        """Let the call go ahead, or have it fail with `error`."""
        response = _RESPONSE.pack(call.id, 0, -error, 0 if error else _CONTINUE)
        fcntl.ioctl(self.descriptor, _SEND, bytearray(response))


def _verdict(condition: tuple[int, int] | None) -> list[tuple[int, int, int, int]]:
    if condition is None:
        return [(_RETURN, 0, 0, _NOTIFY)]
    position, bits = condition
    test = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * position), (_IF_ANY_BIT, 0, 1, bits)]
    return [*test, (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]


def _install(seccomp: int, program: list[tuple[int, int, int, int]]) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    flags = _NEW_LISTENER | _KEEP_SPECULATION | _UNINTERRUPTED
    while (descriptor := int(libc.syscall(seccomp, _SET_FILTER, flags, header))) < 0:
        error = ctypes.get_errno()
        if error == errno.EINVAL and flags & _UNINTERRUPTED:  # before Linux 5.19
            flags &= ~_UNINTERRUPTED
        elif error != errno.EACCES or not _give_up_privileges(libc):
            raise OSError(error, os.strerror(error))
    return descriptor


def _give_up_privileges(libc: ctypes.CDLL) -> bool:
    """Anyone but root must, to set a filter. False if that was done before, or cannot be."""
    was_done = libc.prctl(_PR_SET_NO_NEW_PRIVS + 1, 0, 0, 0, 0)
    return not was_done and not libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def read_memory(thread: int, address: int, size: int) -> bytes:
    """Up to `size` bytes: fewer where the mapping ends."""
    descriptor = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(descriptor, size, address)
    finally:
        os.close(descriptor)
