"""The objective as a kernel: the imbalance of a split is `surplus @ kernel matrix @ surplus`.

A row's surplus is 1 if it is marked and 0 if not, minus the share of rows that are marked. Its
excess is its entry of `kernel matrix @ surplus`. All terms except the two distance terms have
explicit features, so a `Ledger` of fixed size carries them from one block to the next.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance import cells, group_means
from pcaqs_airflow.core.balance.geometry import LEADING, RANK_REACH, RANKS, Weights
from pcaqs_airflow.core.balance.objective import Block, Objective
from pcaqs_airflow.core.jit import kernel

_BINS = np.arange(RANKS, dtype=np.float32)
# A triangle equals a histogram averaged over all shifts of its bins, so it favours no binning.
_RANK_KERNEL = np.maximum(RANK_REACH - abs(_BINS[:, None] - _BINS), 0)
_COLUMNS_PER_BYTE = 255 // RANK_REACH  # One byte can add up the rank kernels of so many columns.
_SLAB = 128  # This many rows are compared at a time, so that they stay in the processor's cache.
_TILE = 16


def fill_kernel_matrix(
    block: Block, objective: Objective, weights: Weights, matrix: NDArray[np.float32]
) -> None:
    """Write the kernel between all rows of `block` into the square `matrix`."""
    left, right = block.products
    for start in range(0, len(matrix), _SLAB):
        slab, earlier = slice(start, start + _SLAB), slice(start + _SLAB)
        if left.shape[1]:
            np.multiply(
                left[slab] @ left[earlier].T, right[slab] @ right[earlier].T, matrix[slab, earlier]
            )
        else:
            matrix[slab, earlier] = 0
    cells.add_cell_kernel(*block.cells, matrix)
    group_means.add_group_kernel(objective.group_means, block.groups, block.values, matrix)
    add_number_kernel(block, objective, weights, matrix)


def add_number_kernel(
    block: Block, objective: Objective, weights: Weights, matrix: NDArray[np.float32]
) -> None:
    """Add the terms that compare numbers alone to the lower triangle, and mirror that triangle."""
    points = _unpadded(block.points.full, objective)
    squares, ranks = np.vecdot(points, points), block.ranks[: None if weights.rank else 0]
    columns = points.T.copy()  # This avoids NumPy's slower routine for symmetric products.
    for start in range(0, len(points), _SLAB):
        inner = points[start : start + _SLAB] @ columns[:, : start + _SLAB]
        _add_from_inner_products(
            inner,
            start,
            squares,
            block.points.shrink,
            ranks,
            weights,
            objective.geometry.blur,
            matrix,
        )
    _mirror(matrix)


def nearby_excess(
    block: Block,
    others: NDArray[np.int64],
    surplus: NDArray[np.float32],
    objective: Objective,
    weights: Weights,
) -> NDArray[np.float32]:
    """The excess that the rows `others` give to the rows of `block`, in the two distance terms."""
    points = _unpadded(block.points.full, objective)
    columns, squares = points.T.copy(), np.vecdot(points, points)
    excess = np.zeros(len(points), np.float32)
    other_points = _unpadded(objective.points.full.take(others, axis=0), objective)
    for start in range(0, len(others), _SLAB):
        slab = other_points[start : start + _SLAB]
        _add_distance_terms(
            excess,
            slab @ columns,
            np.vecdot(slab, slab),
            squares,
            surplus[start:],
            weights,
            objective.geometry.blur,
        )
    return excess


class Ledger:
    """The surplus of all blocks so far, in every term that has explicit features."""

    def __init__(self, block: Block, objective: Objective) -> None:
        """Start with no surplus. `block` only gives the shapes."""
        self._group_means = objective.group_means
        self._sums = np.zeros(block.points.full.shape[1], np.float32)
        self._squares = np.zeros((LEADING, LEADING), np.float32)
        self._ranks = np.zeros((len(block.ranks), RANKS), np.float32)
        self._cells = np.zeros(objective.cell_count, np.float32)
        self._groups = np.zeros_like(objective.group_means.means)
        self._products = np.zeros([side.shape[1] for side in block.products], np.float32)

    def add(self, block: Block, surplus: NDArray[np.float32]) -> None:
        """Record the surplus of a block that has been split."""
        (full, leading, shrink), (left, right) = block.points, block.products
        self._sums += (surplus * shrink) @ full
        self._squares += (leading.T * (surplus * shrink**2)) @ leading
        self._products += (left.T * surplus) @ right
        cells.add_to_cells(*_rank_cells(block), surplus, self._ranks.ravel())
        cells.add_to_cells(*block.cells, surplus, self._cells)
        group_means.add_to_groups(
            self._group_means, block.groups, block.values, surplus, self._groups
        )

    def excess(self, block: Block, weights: Weights) -> NDArray[np.float32]:
        """The excess that the recorded blocks give to the rows of `block`."""
        (full, leading, shrink), (left, right) = block.points, block.products
        excess = weights.mean * shrink * (full @ self._sums)
        excess += weights.covariance * shrink**2 * np.vecdot(leading @ self._squares, leading)
        excess += np.vecdot(left @ self._products, right)
        ranks = weights.rank * (self._ranks @ _RANK_KERNEL)
        cells.add_cell_excess(*_rank_cells(block), ranks.ravel(), excess)
        cells.add_cell_excess(*block.cells, self._cells, excess)
        group_means.add_group_excess(
            self._group_means, block.groups, block.values, self._groups, excess
        )
        return excess


def _rank_cells(block: Block) -> cells.Cells:
    starts = np.arange(len(block.ranks), dtype=np.uint32)[:, None] * RANKS
    return cells.Cells(starts + block.ranks, np.ones(block.ranks.shape, np.float32))


def _unpadded(points: NDArray[np.float32], objective: Objective) -> NDArray[np.floating]:
    geometry = objective.geometry
    return points[:, : max(len(geometry.centre), 2)].astype(geometry.precision)


@kernel
def _distance_terms(squared: np.float32, weights: Weights, blur: np.float32) -> np.float32:
    squared = max(squared, np.float32(0))
    # (1 - s/256)**256 is close to exp(-s), and compiles to vector instructions. The code tracks
    # its drop below 1, which stays accurate for close points.
    drop = min(squared * np.float32(1 / 256), np.float32(0.1))
    for _ in range(8):
        drop *= np.float32(2) - drop
    return -weights.gaussian * drop - weights.energy * (np.sqrt(squared + blur * blur) - blur)


@kernel
def _add_distance_terms(
    totals: NDArray[np.float32],
    inner: NDArray[np.floating],
    row_squares: NDArray[np.floating],
    squares: NDArray[np.floating],
    surplus: NDArray[np.float32],
    weights: Weights,
    blur: np.float32,
) -> None:
    for i in range(len(inner)):
        row, square, amount = inner[i], row_squares[i], surplus[i]
        for j in range(len(totals)):
            squared = np.float32(square + squares[j] - row[j] - row[j])
            totals[j] += amount * _distance_terms(squared, weights, blur)


@kernel
def _add_from_inner_products(
    products: NDArray[np.floating],
    start: int,
    squares: NDArray[np.floating],
    shrink: NDArray[np.float32],
    ranks: NDArray[np.uint8],
    weights: Weights,
    blur: np.float32,
    matrix: NDArray[np.float32],
) -> None:
    """Add to the rows of `matrix` from `start` on, one for each row of `products`."""
    count = products.shape[1]
    reach = np.uint8(RANK_REACH)
    overlap = np.empty(count, np.uint8)
    for i in range(start, start + len(products)):
        row, product, square, factor = matrix[i], products[i - start], squares[i], shrink[i]
        for j in range(count):
            squared = np.float32(square + squares[j] - product[j] - product[j])
            inner = np.float32(product[j]) * factor * shrink[j]
            moments = inner * (weights.mean + weights.covariance * inner)
            row[j] += moments + _distance_terms(squared, weights, blur)

        for first in range(0, len(ranks), _COLUMNS_PER_BYTE):
            for j in range(count):
                overlap[j] = 0
            for column in range(first, min(first + _COLUMNS_PER_BYTE, len(ranks))):
                bins, own = ranks[column], ranks[column, i]
                for j in range(count):
                    gap = np.uint8(max(bins[j], own) - min(bins[j], own))
                    overlap[j] += reach - min(gap, reach)
            for j in range(count):
                row[j] += weights.rank * np.float32(overlap[j])


@kernel
def _mirror(matrix: NDArray[np.float32]) -> None:
    """Copy the lower triangle to the upper one, a narrow band at a time for the cache's sake."""
    count = np.uint64(len(matrix))
    for start in range(np.uint64(0), count, np.uint64(_TILE)):
        stop = min(start + np.uint64(_TILE), count)
        for i in range(stop):
            for j in range(max(start, i), stop):
                matrix[i, j] = matrix[j, i]
