"""The quick split: pair neighbours, and send each pair the way that offsets the pairs before it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import LEADING, RANK_REACH, RANKS, Balancer
from pcaqs_airflow.core.balance.encoding import Encoded
from pcaqs_airflow.core.jit import kernel


def halve_by_walk(
    encoded: Encoded, rows: NDArray[np.int64], balancer: Balancer, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Mark one row of each consecutive pair. An odd last row stays unmarked."""
    marked = np.zeros(len(rows), np.bool_)
    # The jitter breaks ties, and lets each seed take another path.
    jitter = (rng.random(len(rows) // 2, dtype=np.float32) - np.float32(0.5)) * np.float32(0.1)
    _walk(
        *encoded,
        rows,
        np.float32(balancer.mean_weight),
        np.float32(balancer.covariance_weight),
        np.float32(balancer.rank_weight * RANK_REACH),
        balancer.label_weights,
        jitter,
        marked,
    )
    return marked


@kernel
def _walk(
    points: NDArray[np.float32],
    leading: NDArray[np.float32],
    shrink: NDArray[np.float32],
    ranks: NDArray[np.uint8],
    labels: NDArray[np.uint8],
    rows: NDArray[np.int64],
    mean_weight: np.float32,
    covariance_weight: np.float32,
    rank_weight: np.float32,
    label_weights: NDArray[np.float32],
    jitter: NDArray[np.float32],
    marked: NDArray[np.bool_],
) -> None:
    sums = np.zeros(points.shape[1], np.float32)
    products = np.zeros((LEADING, LEADING), np.float32)
    rank_counts = np.zeros((ranks.shape[1], RANKS // 2), np.float32)
    label_counts = np.zeros(label_weights.shape, np.float32)
    x = np.empty(LEADING, np.float32)
    y = np.empty(LEADING, np.float32)
    n = leading.shape[1]

    for pair in range(len(jitter)):
        a, b = rows[2 * pair], rows[2 * pair + 1]
        sa, sb = shrink[a], shrink[b]
        for k in range(n):
            x[k], y[k] = leading[a, k] * sa, leading[b, k] * sb
        lean = jitter[pair]
        for k in range(len(sums)):
            lean += mean_weight * sums[k] * (points[a, k] * sa - points[b, k] * sb)
        for k in range(n):
            for m in range(n):
                lean += covariance_weight * products[k, m] * (x[k] - y[k]) * (x[m] + y[m])
        for k in range(ranks.shape[1]):
            lean += rank_counts[k, ranks[a, k] >> 1] - rank_counts[k, ranks[b, k] >> 1]
        for k in range(labels.shape[1]):
            lean += label_counts[k, labels[a, k]] - label_counts[k, labels[b, k]]

        sign = np.float32(1 if lean < 0 else -1)
        marked[2 * pair + (sign < 0)] = True

        for k in range(len(sums)):
            sums[k] += sign * (points[a, k] * sa - points[b, k] * sb)
        for k in range(n):
            xk, yk = sign * x[k], sign * y[k]
            for m in range(n):
                products[k, m] += xk * x[m] - yk * y[m]
        for k in range(ranks.shape[1]):
            rank_counts[k, ranks[a, k] >> 1] += sign * rank_weight
            rank_counts[k, ranks[b, k] >> 1] -= sign * rank_weight
        for k in range(labels.shape[1]):
            label_counts[k, labels[a, k]] += sign * label_weights[k, labels[a, k]]
            label_counts[k, labels[b, k]] -= sign * label_weights[k, labels[b, k]]
