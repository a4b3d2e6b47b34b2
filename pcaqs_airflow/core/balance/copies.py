"""Exact copies of a row are split evenly before any search.

A search is free in every direction that its objective does not measure. After this step it sees at
most one copy of each row, so it can move the count of no distinct row by more than a rounding.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.jit import kernel

_PROBED_ROWS = 8192
_FEWEST_COPIES = 0.002  # As a share of the probed rows.


def number_copies(
    features: Features, order: NDArray[np.int64], levels: NDArray[np.integer]
) -> NDArray[np.int64] | None:
    """Give equal rows of a level the same number, or return None if hardly any row has a copy.

    `order` lists the rows by stratum. Copies share a stratum, so a few runs of it reveal them.
    """
    if len(order) > 2 * _PROBED_ROWS:
        runs = order[: len(order) // 32 * 32].reshape(32, -1)[:, : _PROBED_ROWS // 32]
        probed = np.sort(row_hashes(features.take(np.sort(runs, axis=None))))
        if np.mean(probed[1:] == probed[:-1]) < _FEWEST_COPIES:
            return None
    # The level takes the low bits, so that no collision can pair rows of different levels.
    bits = np.uint64(int(levels.max()).bit_length())
    keys = row_hashes(features) >> bits << bits | levels.astype(np.uint64)
    distinct, numbers = np.unique(keys, return_inverse=True)
    return numbers if len(distinct) < len(numbers) else None


@kernel
def pair_copies(
    copies: NDArray[np.int64], rows: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the rows that pair up with a copy, pair after pair, and then the rows left over."""
    waiting = np.full(len(copies), -1)
    pairs, paired = np.empty_like(rows), 0
    for row in rows:
        partner = waiting[copies[row]]
        waiting[copies[row]] = row if partner < 0 else -1
        if partner >= 0:
            pairs[paired], pairs[paired + 1] = partner, row
            paired += 2
    single, left = np.empty(len(rows) - paired, np.int64), 0
    for row in rows:
        if waiting[copies[row]] == row:
            single[left] = row
            left += 1
    return pairs[:paired], single


def row_hashes(features: Features) -> NDArray[np.uint64]:
    """Hash each row. A collision only pairs two different rows, which changes no probability."""
    hashes = np.zeros(len(features), np.uint64)
    for column in (*features.numbers.view(np.uint32), *features.codes):
        hashes ^= hashes >> np.uint64(29)
        hashes += column
        hashes *= np.uint64(0xBF58476D1CE4E5B9)
    return hashes
