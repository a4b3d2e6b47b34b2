"""The quick split: pair neighbours, and send each pair the way that offsets the pairs before it.

This is a greedy form of the self-balancing walk used in kernel thinning.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import LEADING, RANKS, Balancer
from pcaqs_airflow.core.balance.points import Encoded
from pcaqs_airflow.core.jit import kernel

_SLAB = 1024  # Rows gathered at a time, to stay in the processor's cache. Even.
_JITTER = 0.2  # Breaks ties, and sends each seed down another path.
# Multiplying a point by each of these rotations of itself gives every product of two axes.
_LAGS = LEADING // 2 + 1
# The walk has no distance terms, so covariances and ranks must carry their part as well.
_COVARIANCE_BOOST = np.float32(3)
_RANK_BOOST = np.float32(12)


def halve_by_walk(
    encoded: Encoded,
    rows: NDArray[np.int64],
    balancer: Balancer,
    rng: np.random.Generator,
    *,
    detailed: bool,
) -> NDArray[np.bool_]:
    """Mark one row of each consecutive pair of `rows`. An odd last row stays unmarked.

    Means and labels are always balanced; covariances and ranks only if `detailed`.
    """
    marked = np.zeros(len(rows), np.bool_)
    jitter = (rng.random(len(rows) // 2, np.float32) - 0.5) * _JITTER
    # Marked minus unmarked so far, already weighted: sums, products, counts in double-width rank
    # cells, and counts of labels.
    imbalance = (
        np.zeros(encoded.points.shape[1], np.float32),
        np.zeros(_LAGS * LEADING, np.float32),
        np.zeros((encoded.ranks.shape[1], RANKS // 2), np.float32),
        np.zeros(balancer.label_weights.shape, np.float32),
    )
    if not detailed:  # Gathering rows takes as long as the walk, so leave what it will not use.
        encoded = encoded._replace(
            leading=encoded.points, ranks=np.empty((len(encoded.points), 0), np.uint8)
        )
    for start in range(0, len(rows), _SLAB):
        _walk(
            *encoded.take(rows[start : start + _SLAB]),
            *imbalance,
            balancer.mean_weight,
            balancer.covariance_weight * _COVARIANCE_BOOST,
            balancer.rank_weight * _RANK_BOOST,
            balancer.label_weights,
            detailed,
            jitter[start // 2 :],
            marked[start:],
        )
    return marked


@kernel
def _walk(
    points: NDArray[np.float32],
    leading: NDArray[np.float32],
    shrink: NDArray[np.float32],
    ranks: NDArray[np.uint8],
    labels: NDArray[np.uint8],
    sums: NDArray[np.float32],
    products: NDArray[np.float32],
    rank_counts: NDArray[np.float32],
    label_counts: NDArray[np.float32],
    mean_weight: np.float32,
    covariance_weight: np.float32,
    rank_weight: np.float32,
    label_weights: NDArray[np.float32],
    detailed: bool,
    jitter: NDArray[np.float32],
    marked: NDArray[np.bool_],
) -> None:
    # Each point followed by its own start, so that a rotation is a plain offset.
    wrapped = np.empty((len(points), LEADING + _LAGS - 1), np.float32)
    if detailed:
        for row in range(len(points)):
            factor = shrink[row]
            for k in range(leading.shape[1]):
                wrapped[row, k] = leading[row, k] * factor
            for k in range(leading.shape[1] // 2):
                wrapped[row, LEADING + k] = leading[row, k] * factor

    for pair in range(len(points) // 2):
        a, b = 2 * pair, 2 * pair + 1
        x, y, x_shrink, y_shrink = wrapped[a], wrapped[b], shrink[a], shrink[b]

        # Positive if marking `a` would add to the imbalance.
        lean = jitter[pair]
        for k in range(len(sums)):
            lean += sums[k] * (points[a, k] * x_shrink - points[b, k] * y_shrink)
        for k in range(labels.shape[1]):
            lean += label_counts[k, labels[a, k]] - label_counts[k, labels[b, k]]
        if detailed:
            for k in range(LEADING):
                for lag in range(_LAGS):
                    lean += products[LEADING * lag + k] * (x[k] * x[k + lag] - y[k] * y[k + lag])
            for k in range(ranks.shape[1]):
                lean += rank_counts[k, ranks[a, k] >> 1] - rank_counts[k, ranks[b, k] >> 1]

        marked[a], marked[b] = lean < 0, not lean < 0
        sign = np.float32(1 if lean < 0 else -1)

        for k in range(len(sums)):
            sums[k] += sign * mean_weight * (points[a, k] * x_shrink - points[b, k] * y_shrink)
        for k in range(labels.shape[1]):
            label_counts[k, labels[a, k]] += sign * label_weights[k, labels[a, k]]
            label_counts[k, labels[b, k]] -= sign * label_weights[k, labels[b, k]]
        if detailed:
            for k in range(LEADING):
                x_k, y_k = sign * covariance_weight * x[k], sign * covariance_weight * y[k]
                for lag in range(_LAGS):
                    products[LEADING * lag + k] += x_k * x[k + lag] - y_k * y[k + lag]
            for k in range(ranks.shape[1]):
                rank_counts[k, ranks[a, k] >> 1] += sign * rank_weight
                rank_counts[k, ranks[b, k] >> 1] -= sign * rank_weight
