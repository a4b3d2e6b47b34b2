"""A mergeable summary of any number of rows, in a size that depends on the columns alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.fidelity.bins import SLOTS, Bins
from pcaqs_airflow.core.jit import kernel
from pcaqs_airflow.core.products import gram

MOST_PRODUCT_DIMENSIONS = 256
_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class Summary:
    """Weighted counts and sums. `a + b` summarises the rows of both.

    Attributes:
        cells: (lines, width) The weight in each cell.
        slots: (projections, SLOTS) The weight in each slot.
        sums: (dimensions,) Of the points.
        products: (dimensions, dimensions) Of the points; empty above MOST_PRODUCT_DIMENSIONS.
    """

    rows: int
    weight: float
    cells: NDArray[np.float64]
    slots: NDArray[np.float64]
    sums: NDArray[np.float64]
    products: NDArray[np.float64]

    def __add__(self, other: Summary) -> Summary:
        return Summary(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def cell_shares(self) -> NDArray[np.float64]:
        return self.cells / self.weight

    @property
    def slot_shares(self) -> NDArray[np.float64]:
        return self.slots / self.weight


def summarise(
    features: Features, bins: Bins, weights: NDArray[np.floating] | None = None
) -> Summary:
    """Summarise one chunk. Threads may call this at once."""
    given = np.empty(0) if weights is None else np.array(weights, np.float64)
    cells = np.zeros((bins.lines, bins.width))
    _tally(bins.cells(features), given, cells)

    dimensions = bins.space.dimensions
    slots = np.empty((len(bins.projections.directions), len(features)), np.uint8)
    sums = np.zeros(dimensions)
    products = np.zeros((dimensions,) * 2 if dimensions <= MOST_PRODUCT_DIMENSIONS else (0, 0))
    factors = np.ones(len(features), np.float32) if weights is None else given.astype(np.float32)
    for start in range(0, len(features), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        points = bins.space.points(features, block)
        slots[:, block] = bins.projections.slots(points)
        sums += points @ factors[block]
        if products.size:
            products += gram(points) if weights is None else points * factors[block] @ points.T
    slot_counts = np.zeros((len(slots), SLOTS))
    _tally(slots, given, slot_counts)
    weight = float(len(features) if weights is None else given.sum())
    return Summary(len(features), weight, cells, slot_counts, sums, products)


@kernel
def _tally(
    codes: NDArray[np.uint8], weights: NDArray[np.float64], counts: NDArray[np.float64]
) -> None:
    """Add each array row of `codes` to that of `counts`. No weights means 1 each."""
    rows = codes.shape[1]
    for line in range(len(codes)):
        values, out = codes[line], counts[line]
        if len(weights):
            for row in range(rows):
                out[values[row]] += weights[row]
            continue
        # Four tallies, so that a run of equal codes does not wait on one counter.
        lanes = np.zeros((4, 256), np.int32)
        for quad in range(rows // 4):
            for lane in range(4):
                lanes[lane, values[4 * quad + lane]] += 1
        for row in range(rows - rows % 4, rows):
            lanes[0, values[row]] += 1
        for code in range(len(out)):
            out[code] += lanes[0, code] + lanes[1, code] + lanes[2, code] + lanes[3, code]
