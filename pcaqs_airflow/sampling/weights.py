"""Probabilities in proportion to a size: a column of weights, or a row's importance.

Balanced selection needs equal probabilities. So each row's probability is rounded, at random and
without bias, to one of the two nearest levels, and each level is drawn as a class of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.io.encoding import number_arrays
from pcaqs_airflow.io.table import Chunk, RowError

Array = NDArray[np.float64]

LEVELS = 100
"""Level 0 has probability 1, and each further level has the probability before it over _STEP."""

_STEP = 2**0.5
_BIN_BITS = 44  # What is left of a float64 without these bits is its value to within 1/256.


@dataclass(frozen=True)
class Sizes:
    """Gives each row's size. `columns` are those that it reads."""

    columns: list[str]
    of: Callable[[Chunk], Array]


def column_sizes(name: str) -> Sizes:
    """Sizes from a column. As in pandas, a null counts as 0, and such a row is never drawn."""

    def of(chunk: Chunk) -> Array:
        sizes = next(number_arrays(chunk.data, [(name, None)])).astype(np.float64)
        if len(invalid := np.flatnonzero((sizes < 0) | np.isinf(sizes))):
            raise RowError(
                f"weights column {name!r} is negative or infinite in ",
                chunk.start + int(invalid[0]),
                ". Probabilities cannot be in proportion to that. Remove such rows with where, or "
                "use another column.",
            )
        return np.nan_to_num(sizes)

    return Sizes([name], of)


@dataclass(frozen=True)
class SizeHistogram:
    """The count and the sum of the sizes, in narrow bins inside each class. `+` merges two."""

    keys: Counts
    counts: NDArray
    sums: NDArray

    @classmethod
    def of(cls, classes: Counts, sizes: Array) -> SizeHistogram:
        """The histogram of some positive sizes."""
        keys = classes << (64 - _BIN_BITS) | sizes.view(np.int64) >> _BIN_BITS
        return cls(keys, np.ones(len(keys)), sizes)._merged()

    def __add__(self, other: SizeHistogram) -> SizeHistogram:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return SizeHistogram(*map(np.concatenate, pairs))._merged()

    def scales(self, quotas: Counts) -> Array:
        """For each class, the factor that turns sizes into probabilities which give its quota."""
        edges = np.searchsorted(self.keys >> (64 - _BIN_BITS), np.arange(len(quotas) + 1))
        scales = np.zeros(len(quotas))
        for index in np.flatnonzero(np.diff(edges)):
            span = slice(edges[index], edges[index + 1])
            scales[index] = _scale(self.counts[span][::-1], self.sums[span][::-1], quotas[index])
        return scales * (1 + 2**-8)  # So that the width of a bin loses no row that must be kept.

    def _merged(self) -> SizeHistogram:
        keys, index = np.unique(self.keys, return_inverse=True)
        return SizeHistogram(keys, np.bincount(index, self.counts), np.bincount(index, self.sums))


def round_to_levels(probabilities: Array, rng: np.random.Generator) -> tuple[Counts, Array]:
    """Each row's level, and its own probability over its level's."""
    probabilities = probabilities.clip(_STEP ** (2 - LEVELS), 1)
    upper = np.floor(np.log(probabilities) / -np.log(_STEP)).astype(np.int64)
    ratios = probabilities * _STEP**upper
    falls = rng.random(len(ratios)) < (1 - ratios) / (1 - 1 / _STEP)
    return upper + falls, np.where(falls, ratios * _STEP, ratios)


def level_probabilities(levels: Counts, counts: Counts, quota: int) -> Array:
    """Probabilities for the levels of one class, in increasing order, that give exactly `quota`."""
    sizes = _STEP ** -levels.astype(np.float64)
    if levels[0] == 0 and counts[0] < quota:
        sizes[0] = 1e100  # These rows must be kept, however the others were rounded.
    return np.minimum(sizes * _scale(counts, counts * sizes, quota), 1)


def _scale(counts: NDArray, sums: Array, quota: int) -> float:
    """The factor at which `min(factor * size, 1)` adds up to `quota`. Sizes must decrease."""
    kept_before = np.cumsum(counts) - counts
    return float(np.max((quota - kept_before) / np.cumsum(sums[::-1])[::-1]))
