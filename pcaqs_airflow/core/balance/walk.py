"""The quick split: pair neighbours, and send each pair the way that offsets the pairs before it.

This is a greedy form of the self-balancing walk used in kernel thinning.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.effort import Detail
from pcaqs_airflow.core.balance.geometry import LEADING, RANKS, Weights
from pcaqs_airflow.core.balance.group_means import GroupMeans
from pcaqs_airflow.core.balance.objective import Block, Objective
from pcaqs_airflow.core.jit import kernel

# This many rows are gathered at a time. A power of two would make the columns of one row compete
# for the same place in the processor's cache.
_SLAB = 2032
_JITTER = 0.2  # This noise breaks ties, and sends each seed down another path.
# Multiplying a point by each of these rotations of itself gives every product of two axes.
_LAGS = LEADING // 2 + 1
# The walk has no distance terms, so covariances and ranks must do their work as well.
_COVARIANCE_BOOST = 3
_RANK_BOOST = 12

Totals = tuple[NDArray[np.float32], ...]


def halve_by_walk(
    objective: Objective, rows: NDArray[np.int64], detail: Detail, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Mark one row of each consecutive pair of `rows`. An odd last row stays unmarked."""
    marked = np.zeros(len(rows), np.bool_)
    jitter = (rng.random(len(rows) // 2, np.float32) - 0.5) * _JITTER
    weights = objective.geometry.weights.times(0, 0, 1, _COVARIANCE_BOOST, _RANK_BOOST)
    groups = objective.group_means
    for start in range(0, len(rows), _SLAB):
        block = objective.block(rows[start : start + _SLAB], detail)
        if not start:
            # For each term, the weighted sum of the marked rows minus that of the unmarked rows.
            shapes = (
                block.points.full.shape[1],
                _LAGS * LEADING,
                (len(block.ranks), RANKS // 2),
                objective.cell_count,
                groups.means.shape,
                [side.shape[1] for side in block.products],
            )
            totals = tuple(np.zeros(shape, np.float32) for shape in shapes)
        _walk(block, groups, weights, totals, jitter[start // 2 :], marked[start:])
    return marked


@kernel
def _walk(
    block: Block,
    term: GroupMeans,
    weights: Weights,
    totals: Totals,
    jitter: NDArray[np.float32],
    marked: NDArray[np.bool_],
) -> None:
    """All terms are written out in one function, because a call for each pair would be slow."""
    (points, leading, shrink), ranks, (cells, amounts), groups, values, (left, right) = block
    sums, squares, rank_totals, cell_totals, group_totals, products = totals
    means, group_weights, balanced = term.means, term.weights, term.balanced
    shapes = len(ranks) > 0
    # Each point is followed by its own start, so that a rotation is a plain offset.
    wrapped = np.empty((len(points), LEADING + _LAGS - 1), np.float32)
    if shapes:
        for row in range(len(points)):
            factor = shrink[row]
            for k in range(leading.shape[1]):
                wrapped[row, k] = leading[row, k] * factor
            for k in range(leading.shape[1] // 2):
                wrapped[row, LEADING + k] = leading[row, k] * factor

    for pair in range(len(points) // 2):
        a, b = 2 * pair, 2 * pair + 1
        x, y, x_shrink, y_shrink = wrapped[a], wrapped[b], shrink[a], shrink[b]

        # The lean is positive if marking `a` would add to the imbalance.
        lean = jitter[pair]
        for k in range(len(sums)):
            lean += sums[k] * (points[a, k] * x_shrink - points[b, k] * y_shrink)
        for k in range(len(cells)):
            lean += (
                cell_totals[cells[k, a]] * amounts[k, a] - cell_totals[cells[k, b]] * amounts[k, b]
            )
        for column in range(len(groups)):
            g, h = groups[column, a], groups[column, b]
            if balanced[g] or balanced[h]:
                for k in range(values.shape[1]):
                    lean += group_totals[g, k] * (values[a, k] - means[g, k]) - group_totals[
                        h, k
                    ] * (values[b, k] - means[h, k])
        for m in range(left.shape[1]):
            for k in range(right.shape[1]):
                lean += products[m, k] * (left[a, m] * right[a, k] - left[b, m] * right[b, k])
        if shapes:
            for k in range(LEADING):
                for lag in range(_LAGS):
                    lean += squares[LEADING * lag + k] * (x[k] * x[k + lag] - y[k] * y[k + lag])
            for k in range(len(ranks)):
                lean += rank_totals[k, ranks[k, a] >> 1] - rank_totals[k, ranks[k, b] >> 1]

        marked[a], marked[b] = lean < 0, not lean < 0
        sign = np.float32(1 if lean < 0 else -1)

        for k in range(len(sums)):
            sums[k] += sign * weights.mean * (points[a, k] * x_shrink - points[b, k] * y_shrink)
        for k in range(len(cells)):
            cell_totals[cells[k, a]] += sign * amounts[k, a]
            cell_totals[cells[k, b]] -= sign * amounts[k, b]
        for column in range(len(groups)):
            g, h = groups[column, a], groups[column, b]
            if balanced[g]:
                for k in range(values.shape[1]):
                    group_totals[g, k] += sign * group_weights[g, k] * (values[a, k] - means[g, k])
            if balanced[h]:
                for k in range(values.shape[1]):
                    group_totals[h, k] -= sign * group_weights[h, k] * (values[b, k] - means[h, k])
        for m in range(left.shape[1]):
            x_m, y_m = sign * left[a, m], sign * left[b, m]
            for k in range(right.shape[1]):
                products[m, k] += x_m * right[a, k] - y_m * right[b, k]
        if shapes:
            for k in range(LEADING):
                x_k, y_k = sign * weights.covariance * x[k], sign * weights.covariance * y[k]
                for lag in range(_LAGS):
                    squares[LEADING * lag + k] += x_k * x[k + lag] - y_k * y[k + lag]
            for k in range(len(ranks)):
                rank_totals[k, ranks[k, a] >> 1] += sign * weights.rank
                rank_totals[k, ranks[k, b] >> 1] -= sign * weights.rank
