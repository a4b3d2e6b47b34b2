"""The one way in which kernels are compiled."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered so that loops vectorise; NaN and infinity keep their meaning.
_VECTOR_MATH = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Function) -> Function:
    """Compile on first use and cache on disk.

    Kernels are serial and release the GIL. The engine's threads supply the parallelism, which
    keeps results independent of the worker count and processes safe to fork.
    """
    compiler = numba.njit(nogil=True, cache=True, fastmath=_VECTOR_MATH, error_model="numpy")
    try:
        return cast(Function, compiler(function))
    except RuntimeError:  # Neither the install nor the home folder is writable.
        numba.config.CACHE_DIR = _private_cache()  # type: ignore[attr-defined]
        return cast(Function, compiler(function))


def _private_cache() -> str:
    """Cached kernels are executed, so never trust a folder that another user could fill."""
    folder = Path(tempfile.gettempdir(), f"pcaqs-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        return tempfile.mkdtemp(prefix="pcaqs-kernels-")
    return str(folder)
