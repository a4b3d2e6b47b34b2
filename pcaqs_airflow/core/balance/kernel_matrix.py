"""The objective, as a kernel: a split's imbalance is `w @ likeness @ w` for its surpluses `w`.

A row's surplus is 1 if it is marked and 0 if not, less the share of rows marked. The kernel adds
up energy distance, a Gaussian kernel, means, covariances, ranks and labels. The last four have
explicit features, so a `Ledger` of fixed size carries them from block to block.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import LEADING, RANK_REACH, RANKS, Balancer
from pcaqs_airflow.core.balance.points import Encoded
from pcaqs_airflow.core.jit import kernel
from pcaqs_airflow.core.randomness import mix

_CELLS = np.arange(RANKS, dtype=np.float32)
# A triangle equals a histogram averaged over all shifts of its bins, so it favours no binning.
_RANK_LIKENESS = np.maximum(RANK_REACH - abs(_CELLS[:, None] - _CELLS), 0)
_COLUMNS_PER_BYTE = 255 // RANK_REACH  # How many columns' rank likenesses a byte can add up.
# The other terms hardly tell very close points apart, so all copies of one could go the same way.
_TWIN_LIKENESS = np.float32(0.02)
_SLAB = 128  # Rows compared at a time, to stay in the processor's cache.


def likeness_within(block: Encoded, balancer: Balancer, out: NDArray[np.float32]) -> None:
    """Write the kernel between all rows of `block` into the square matrix `out`."""
    points = block.points.astype(balancer.precision, copy=False)
    # Without the copy NumPy would take its routine for symmetric products, which is slower.
    columns, squares = points.T.copy(), np.vecdot(points, points)
    cells = block.ranks.T.copy(), block.labels.T.copy(), _twins(block.points)
    for start in range(0, len(points), _SLAB):
        _from_inner_products(
            points[start : start + _SLAB] @ columns,
            start,
            squares,
            block.shrink,
            *cells,
            balancer.energy_weight,
            balancer.gaussian_weight,
            balancer.mean_weight,
            balancer.covariance_weight,
            balancer.rank_weight,
            balancer.label_weights,
            out,
        )


def _twins(points: NDArray[np.float32]) -> NDArray[np.uint32]:
    """A hash of each point that has a copy, and 0 for the others."""
    factors = mix(np.arange(points.shape[1], dtype=np.uint64)).astype(np.uint32) | np.uint32(1)
    hashes = points.view(np.uint32) @ factors | np.uint32(1)
    _, index, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return hashes * (counts[index] > 1)


def nearby_excess(
    block: Encoded, others: NDArray[np.float32], surplus: NDArray[np.float32], balancer: Balancer
) -> NDArray[np.float32]:
    """`likeness @ surplus` between `block` and the points `others`, for the two distance terms."""
    excess = np.zeros(len(block.points), np.float32)
    points = block.points.astype(balancer.precision, copy=False)
    columns, squares = points.T.copy(), np.vecdot(points, points)
    for start in range(0, len(others), _SLAB):
        slab = others[start : start + _SLAB].astype(balancer.precision, copy=False)
        _add_distance_terms(
            excess,
            slab @ columns,
            np.vecdot(slab, slab),
            squares,
            surplus[start:],
            balancer.energy_weight,
            balancer.gaussian_weight,
        )
    return excess


class Ledger:
    """The surplus of all blocks so far in means, covariances, ranks and labels."""

    def __init__(self, encoded: Encoded, balancer: Balancer) -> None:
        self._sums = np.zeros(encoded.points.shape[1], np.float32)
        self._products = np.zeros((LEADING, LEADING), np.float32)
        self._ranks = np.zeros((encoded.ranks.shape[1], RANKS), np.float32)
        self._labels = np.zeros(balancer.label_weights.shape, np.float32)

    def add(self, block: Encoded, surplus: NDArray[np.float32]) -> None:
        self._sums += (surplus * block.shrink) @ block.points
        self._products += (block.leading.T * (surplus * block.shrink**2)) @ block.leading
        _add_counts(self._ranks, block.ranks, surplus)
        _add_counts(self._labels, block.labels, surplus)

    def excess(self, block: Encoded, balancer: Balancer) -> NDArray[np.float32]:
        """`likeness @ surplus` between `block` and the blocks added, for these four terms."""
        linear = block.shrink * (block.points @ self._sums)
        quadratic = block.shrink**2 * np.vecdot(block.leading @ self._products, block.leading)
        excess = balancer.mean_weight * linear + balancer.covariance_weight * quadratic
        _add_lookups(excess, balancer.rank_weight * (self._ranks @ _RANK_LIKENESS), block.ranks)
        _add_lookups(excess, balancer.label_weights * self._labels, block.labels)
        return excess


@kernel
def _distance_terms(
    squared: np.float32, energy_weight: np.float32, gaussian_weight: np.float32
) -> np.float32:
    squared = max(squared, np.float32(0))
    # (1 - s/256)**256 is close to exp(-s), and vectorises. It is kept as its drop below 1, which
    # stays accurate for close points.
    drop = min(squared * np.float32(1 / 256), np.float32(0.1))
    for _ in range(8):
        drop *= np.float32(2) - drop
    return -gaussian_weight * drop - energy_weight * np.sqrt(squared)


@kernel
def _add_distance_terms(
    totals: NDArray[np.float32],
    inner: NDArray[np.floating],
    row_squares: NDArray[np.floating],
    squares: NDArray[np.floating],
    surplus: NDArray[np.float32],
    energy_weight: np.float32,
    gaussian_weight: np.float32,
) -> None:
    for i in range(len(inner)):
        row, square, amount = inner[i], row_squares[i], surplus[i]
        for j in range(len(totals)):
            squared = np.float32(square + squares[j] - row[j] - row[j])
            totals[j] += amount * _distance_terms(squared, energy_weight, gaussian_weight)


@kernel
def _from_inner_products(
    products: NDArray[np.floating],
    start: int,
    squares: NDArray[np.floating],
    shrink: NDArray[np.float32],
    ranks: NDArray[np.uint8],
    labels: NDArray[np.uint8],
    twins: NDArray[np.uint32],
    energy_weight: np.float32,
    gaussian_weight: np.float32,
    mean_weight: np.float32,
    covariance_weight: np.float32,
    rank_weight: np.float32,
    label_weights: NDArray[np.float32],
    matrix: NDArray[np.float32],
) -> None:
    """Fill the rows of `matrix` from `start` on, one for each row of `products`."""
    count = len(matrix)
    reach = np.uint8(RANK_REACH)
    overlap = np.empty(count, np.uint8)
    for i in range(start, start + len(products)):
        row, product, square, factor = matrix[i], products[i - start], squares[i], shrink[i]
        twin, bond = twins[i], _TWIN_LIKENESS if twins[i] else np.float32(0)
        for j in range(count):
            squared = np.float32(square + squares[j] - product[j] - product[j])
            inner = np.float32(product[j]) * factor * shrink[j]
            moments = inner * (mean_weight + covariance_weight * inner)
            distances = _distance_terms(squared, energy_weight, gaussian_weight)
            row[j] = moments + distances + (bond if twins[j] == twin else np.float32(0))

        for first in range(0, len(ranks), _COLUMNS_PER_BYTE):
            for j in range(count):
                overlap[j] = 0
            for column in range(first, min(first + _COLUMNS_PER_BYTE, len(ranks))):
                cells, own = ranks[column], ranks[column, i]
                for j in range(count):
                    gap = np.uint8(max(cells[j], own) - min(cells[j], own))
                    overlap[j] += reach - min(gap, reach)
            for j in range(count):
                row[j] += rank_weight * np.float32(overlap[j])

        for column in range(len(labels)):
            cells, own = labels[column], labels[column, i]
            weight = label_weights[column, own]
            for j in range(count):
                row[j] += weight if cells[j] == own else np.float32(0)


@kernel
def _add_counts(
    table: NDArray[np.float32], cells: NDArray[np.uint8], amounts: NDArray[np.float32]
) -> None:
    for row in range(len(cells)):
        for column in range(len(table)):
            table[column, cells[row, column]] += amounts[row]


@kernel
def _add_lookups(
    totals: NDArray[np.float32], table: NDArray[np.float32], cells: NDArray[np.uint8]
) -> None:
    for row in range(len(cells)):
        total = np.float32(0)
        for column in range(len(table)):
            total += table[column, cells[row, column]]
        totals[row] += total
