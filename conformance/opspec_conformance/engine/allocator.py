"""The C library's allocator, for commands that make and drop large arrays all the time."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from returning memory to the system.

    Otherwise each new array faults its pages in again, and that can cost ten times its op.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
