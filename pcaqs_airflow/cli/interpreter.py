"""Settings for a whole process. Only our own processes get them, and never a library's caller."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def tune() -> None:
    # Imports make a million objects that never die, and each collection would visit them all.
    gc.set_threshold(500_000)
    # BLAS is only ever used on one thread, and its idle ones spin when it loads.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


def keep_freed_memory() -> None:
    """Trade some memory for speed, in the process that reads the source."""
    if sys.platform == "linux":
        # Each chunk's arrays would otherwise go back to the system, to be zeroed for the next.
        with suppress(AttributeError):  # Not glibc
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
            mallopt(_M_TOP_PAD, 64 * 2**20)
            # With one allocator, NumPy can reuse the memory that Arrow has freed.
            os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def release_memory() -> None:
    """Give back what the allocators have kept for the next chunk."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
