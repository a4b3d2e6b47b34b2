"""Whether a sample holds rows more often than its source can explain."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

_FALSE_ALARM_RATE = 1e-6  # Small beside the metrics', since a real fault is never near the limit.
_LEAST_UNEVEN_ROWS = 24  # Each is a multiple of any factor about half the time at most.


@dataclass(frozen=True)
class Repeats:
    """Of some `distinct` rows of a sample, how many are `repeated`, and how many chance allows.

    Attributes:
        factor: Above 1 if every row's count is a multiple of this, which chance cannot explain.
    """

    distinct: int
    repeated: int
    limit: int
    factor: int = 1

    @property
    def passed(self) -> bool:
        return self.repeated <= self.limit and self.factor == 1


def count_repeats(held: NDArray[np.integer], expected: NDArray[np.float64]) -> Repeats:
    """Each distinct row of the sample is `held` some times, and was `expected` some times.

    Rows expected more than once say nothing, as an even sampler repeats them all. The others are
    held to a draw with replacement, which repeats more than any draw without.
    """
    rare = (expected > 0) & (expected <= 1)
    means = expected[rare]
    if not len(means):
        return Repeats(0, 0, 0)
    # A Poisson count that is at least 1 is more with this chance. The binomial at their mean has
    # the heavier tail (Hoeffding, 1956).
    chance = np.mean(1 - means / np.expm1(means))
    tails = special.bdtrc(np.arange(len(means)), len(means), chance)
    repeated = np.count_nonzero(held[rare] > 1)
    return Repeats(len(means), int(repeated), int(np.count_nonzero(tails > _FALSE_ALARM_RATE)))


def common_factor(held: NDArray[np.integer], expected: NDArray[np.float64]) -> int:
    """What shows copying where every row is common. Counts that match the source's are no sign."""
    uneven = np.count_nonzero(np.abs(held - expected) >= 1)
    return int(np.gcd.reduce(held)) if uneven >= _LEAST_UNEVEN_ROWS else 1
