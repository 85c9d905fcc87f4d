"""A system-call filter: a program may start threads, and no process or shared memory.

The memory limit is on one process's address space, so either would get round it.
"""

import errno
import platform
import struct

# For each machine: its audit code, the numbers of clone and clone3, and the calls to refuse
# (fork, vfork, memfd_create, memfd_secret, shmget, msgget, unshare, io_uring_setup).
_MACHINES = {
    "x86_64": (0xC000003E, 56, 435, (57, 58, 319, 447, 29, 68, 272, 425)),
    "aarch64": (0xC00000B7, 220, 435, (279, 447, 194, 186, 97, 425)),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_SET, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_CLONE_THREAD, _X32_CALLS = 0x10000, 0x40000000


def program() -> bytes | None:
    """In classic BPF, as bubblewrap takes it. None for a machine that we lack the numbers of."""
    if platform.machine() not in _MACHINES:
        return None
    architecture, clone, clone3, refused = _MACHINES[platform.machine()]
    refuse, allow = (_RETURN, 0, 0, _FAIL | errno.EPERM), (_RETURN, 0, 0, _ALLOW)
    # Each is (operation, lines to skip if true, lines to skip if false, operand).
    lines = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    lines += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse]
    for number in refused:
        lines += [(_IF_EQUAL, 0, 1, number), refuse]
    # A filter cannot read clone3's flags. Told that there is no such call, libc uses clone.
    lines += [(_IF_EQUAL, 0, 1, clone3), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    lines += [(_IF_EQUAL, 0, 3, clone), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    lines += [(_IF_SET, 1, 0, _CLONE_THREAD), refuse, allow]
    return b"".join(struct.pack("=HBBI", *line) for line in lines)
