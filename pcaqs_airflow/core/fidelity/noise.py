"""How far the share of each cell strays by chance, stated as the size of a plain sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.fidelity.bins import Bins
from pcaqs_airflow.core.fidelity.units import Units

Array = NDArray[np.float64]

_UNITS = 2048
_UNSEEN_UNITS = 2


@dataclass(frozen=True)
class Noise:
    """Effective sample sizes, for each line of the bins.

    Attributes:
        usual_rows: (lines,) The size that gives the average error.
        cell_rows: (lines, width) The size that bounds each cell's tail.
        line_rows: (lines,) The size that bounds any contrast between a line's cells.
        fraction: The sampling fraction.
    """

    usual_rows: Array
    cell_rows: Array
    line_rows: Array
    fraction: float


def cell_noise(shares: Array, bins: Bins, units: Units) -> Noise:
    """`shares` are the source's, of shape (lines, width)."""
    if units.simple:
        rows = np.full(shares.shape, units.effective_units)
        return Noise(rows[:, 0], rows, rows[:, 0], units.fraction)
    spread = _Spread(units)
    cells, _ = bins.cells(spread.units.features)
    usual, by_cell, by_line = zip(*map(spread.of_line, cells, shares), strict=True)
    return Noise(1 / np.array(usual), 1 / np.array(by_cell), 1 / np.array(by_line), units.fraction)


class _Spread:
    """Design effects, as variances of a share over p(1 - p). A plain sample has 1 / rows."""

    def __init__(self, whole: Units) -> None:
        self.units = units = whole.thin(_UNITS)
        self.sizes = units.sizes
        self.fraction = float(whole.probabilities.min())
        jumps = whole.sizes / whole.probabilities
        self.largest_jump = whole.largest_jump
        self.row_mass = units.copies[units.unit_of_row] * units.shares
        self.thinning = units.thinning
        self.least_variance = units.least_variance
        # A cell may hold a few units that the draw missed. Suppose that they are large.
        self.unseen_mass = 0.0 if units.copies.max() < 1.001 else _UNSEEN_UNITS / len(units.copies)
        self.unseen_jump = jumps.max()

    def of_line(self, cells: NDArray[np.uint8], shares: Array) -> tuple[float, Array, float]:
        units, held = self.units, shares > 0
        by_cell = np.full(len(shares), self.largest_jump)
        if held.sum() < 2:
            return self.largest_jump, by_cell, self.largest_jump
        p, cells = shares[held], np.maximum(np.cumsum(held) - 1, 0)[cells]
        size = len(self.sizes) * len(p)
        totals = np.bincount(units.unit_of_row * len(p) + cells, units.shares, size).reshape(
            -1, len(p)
        )
        errors = totals - np.outer(self.sizes, p)
        pulls = units.copies / units.probabilities
        covariance = (errors.T * pulls) @ errors
        seen = np.bincount(cells, self.row_mass, len(p))
        plain = seen * (1 - p) ** 2 + (self.row_mass.sum() - seen) * p**2

        large_entities = np.minimum(units.large_entities[:, None], p)
        unseen = np.minimum(self.unseen_mass, p)
        unseen_jump = np.minimum(self.unseen_jump, p / self.fraction)
        second = (
            np.diag(covariance) + unseen * unseen_jump + (large_entities**2).sum(0) / self.fraction
        )
        third = (pulls / units.probabilities) @ (np.abs(errors) * errors**2)
        third += unseen * unseen_jump**2 + (large_entities**3).sum(0) / self.fraction**2
        variance = second / (plain + unseen)
        # Units of uneven size or weight skew a share more than a binomial of this variance.
        skew = np.maximum(third / np.maximum(second, 1e-300) - variance, 0)
        cautious = (np.sqrt(variance) + skew / np.sqrt(p * (1 - p))) ** 2
        # An entity that the pilot holds in part varies more than the whole of it would.
        partial = self.thinning @ (1 - 2 * p[cells] + p @ p)
        usual = max((np.trace(covariance) - partial) / plain.sum(), self.least_variance)
        by_cell[held] = np.minimum(np.maximum(cautious, usual), self.largest_jump)

        scale = np.sqrt(np.maximum(seen, p))
        strongest = np.linalg.eigvalsh(covariance / np.outer(scale, scale))[-1]
        return usual, by_cell, min(max(strongest, float(shares @ by_cell)), self.largest_jump)
