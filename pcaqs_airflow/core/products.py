"""Sums of products of a few long rows. BLAS spends most of its time repacking such shapes."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.jit import kernel

_MOST_ROWS = 96  # Beyond this, BLAS is as fast.
_RUN = 1024  # Values of each row that are multiplied out while they are in the CPU's cache.


def gram(rows: NDArray[np.floating]) -> NDArray[np.float64]:
    """`rows @ rows.T`, for C-contiguous `rows`."""
    count = len(rows)
    if count > _MOST_ROWS:
        return np.asarray(rows @ rows.T, np.float64)
    products = np.zeros((count + 3, count + 3))
    _add_products(rows, products)
    return products[:count, :count]


@kernel
def _add_products(rows: NDArray[np.floating], out: NDArray[np.float64]) -> None:
    """Four rows by two at a time, so that each value that is loaded is used several times."""
    last = len(rows) - 1
    for start in range(0, rows.shape[1], _RUN):
        stop = start + _RUN
        for i in range(0, len(rows), 4):
            a, b = rows[i, start:stop], rows[min(i + 1, last), start:stop]
            c, d = rows[min(i + 2, last), start:stop], rows[min(i + 3, last), start:stop]
            for j in range(i, len(rows), 2):
                x, y = rows[j, start:stop], rows[min(j + 1, last), start:stop]
                ax = bx = cx = dx = ay = by = cy = dy = rows.dtype.type(0)
                for k in range(len(a)):
                    ax, ay = ax + a[k] * x[k], ay + a[k] * y[k]
                    bx, by = bx + b[k] * x[k], by + b[k] * y[k]
                    cx, cy = cx + c[k] * x[k], cy + c[k] * y[k]
                    dx, dy = dx + d[k] * x[k], dy + d[k] * y[k]
                for row, (with_x, with_y) in enumerate(((ax, ay), (bx, by), (cx, cy), (dx, dy))):
                    out[i + row, j] += with_x
                    out[i + row, j + 1] += with_y
    for i in range(len(rows)):
        for j in range(i):
            out[i, j] = out[j, i]
