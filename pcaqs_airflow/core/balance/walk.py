"""The quick split: pair neighbours, and send each pair the way that offsets the pairs before it.

This is a greedy form of the self-balancing walk used in kernel thinning.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.effort import Detail, Walk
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
_RANK_WIDTH = 2  # So many quantile bins count as one.
_PARTIAL_STEP = 8  # A partial walk visits one of this many pairs.
_FEWEST_FOR_PARTIAL = 8000

Totals = tuple[NDArray[np.float32], ...]


def halve_by_walk(
    objective: Objective,
    rows: NDArray[np.int64],
    scales: NDArray[np.float32],
    walk: Walk,
    rng: np.random.Generator,
) -> NDArray[np.bool_]:
    """Mark one row of each consecutive pair of `rows`. An odd last row stays unmarked.

    `scales` has the weight of each row, which is the same for both rows of a pair.
    """
    if walk.detail == Detail.MODELS:
        objective.run_guides(rows)
    pairs = rows[: len(rows) // 2 * 2].reshape(-1, 2)
    signs = np.zeros(len(pairs), np.float32)  # 1 marks the first row, and -1 the second.
    weights = objective.geometry.weights.times(0, 0, 1, _COVARIANCE_BOOST, _RANK_BOOST)
    totals = _empty_totals(objective.block(rows[:2], walk.detail), objective)
    walked = np.arange(len(pairs))
    if walk.partial and len(pairs) > _FEWEST_FOR_PARTIAL:
        # Adding up the rows in table order is several times faster than walking through them.
        walked = rng.permutation(walked[::_PARTIAL_STEP])
        signs[:] = 2 * rng.integers(2, size=len(pairs), dtype=np.int8) - 1
        signs[walked] = 0
        row_signs = np.zeros(len(objective.points.full), np.float32)
        row_signs[pairs[:, 0]] = signs * scales[1::2]
        row_signs[pairs[:, 1]] = -signs * scales[1::2]
        sums, cells = objective.simple_totals(row_signs)
        totals[0][:], totals[3][: len(cells)] = weights.mean * sums, cells

    sizes = scales[2 * walked]
    jitter = (rng.random(len(walked), np.float32) - 0.5) * _JITTER
    decided, order, threshold = signs[walked], pairs.take(walked, axis=0).ravel(), 0.0
    for _ in range(walk.passes):
        leans = 0.0
        for index, block in enumerate(objective.blocks(order, walk.detail, _SLAB, _RANK_WIDTH)):
            state = (each[index * _SLAB // 2 :] for each in (sizes, jitter, decided))
            leans += _walk(block, objective.group_means, weights, totals, threshold, *state)
        threshold = threshold or leans / len(walked)
    signs[walked] = decided
    marked = np.zeros(len(rows), np.bool_)
    marked[:-1:2], marked[1::2] = signs > 0, signs < 0
    return marked


def _empty_totals(block: Block, objective: Objective) -> Totals:
    """For each term, the weighted sum of the marked rows minus that of the unmarked rows."""
    shapes = (
        block.points.full.shape[1],
        _LAGS * LEADING,
        (len(block.ranks), RANKS // _RANK_WIDTH),
        objective.cell_count,
        objective.group_means.means.shape,
        [side.shape[1] for side in block.products],
    )
    return tuple(np.zeros(shape, np.float32) for shape in shapes)


@kernel
def _walk(
    block: Block,
    term: GroupMeans,
    weights: Weights,
    totals: Totals,
    threshold: float,
    sizes: NDArray[np.float32],
    jitter: NDArray[np.float32],
    signs: NDArray[np.float32],
) -> float:
    """Decide each pair of the block, and return the sum of the sizes of their leans.

    A pair that was decided in an earlier pass is taken back and decided again, if it adds more than
    `threshold` to the imbalance. All terms are written out here, because calls would be slow.
    The lean is positive if marking the pair's first row would add to the imbalance.
    """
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

    pair, leans = 0, 0.0
    while pair < len(points) // 2:
        a, b, size = 2 * pair, 2 * pair + 1, sizes[pair]
        x, y, x_shrink, y_shrink = wrapped[a], wrapped[b], shrink[a], shrink[b]

        lean = jitter[pair]
        for k in range(len(sums)):
            lean += sums[k] * (points[a, k] * x_shrink - points[b, k] * y_shrink)
        for k in range(len(cells)):
            lean += cell_totals[cells[k, a]] * amounts[k, a]
            lean -= cell_totals[cells[k, b]] * amounts[k, b]
        for column in range(len(groups)):
            g, h = groups[column, a], groups[column, b]
            if balanced[g] or balanced[h]:
                for k in range(values.shape[1]):
                    lean += group_totals[g, k] * (values[a, k] - means[g, k])
                    lean -= group_totals[h, k] * (values[b, k] - means[h, k])
        for m in range(left.shape[1]):
            for k in range(right.shape[1]):
                lean += products[m, k] * (left[a, m] * right[a, k] - left[b, m] * right[b, k])
        if shapes:
            for k in range(LEADING):
                for lag in range(_LAGS):
                    lean += squares[LEADING * lag + k] * (x[k] * x[k + lag] - y[k] * y[k + lag])
            for k in range(len(ranks)):
                lean += rank_totals[k, ranks[k, a]] - rank_totals[k, ranks[k, b]]

        if signs[pair] == 0:
            sign = signs[pair] = np.float32(1 if lean < 0 else -1)
            pair, leans = pair + 1, leans + abs(lean)
        elif signs[pair] * lean > threshold * size:
            sign, signs[pair] = -signs[pair], 0
        else:
            pair += 1
            continue
        sign *= size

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
                rank_totals[k, ranks[k, a]] += sign * weights.rank
                rank_totals[k, ranks[k, b]] -= sign * weights.rank
    return leans
