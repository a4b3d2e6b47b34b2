"""The thorough split: within blocks of neighbours, swap rows between the parts while that helps."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import CODES, LEADING, RANK_REACH, RANKS, Balancer, P
from pcaqs_airflow.core.balance.encoding import Encoded
from pcaqs_airflow.core.jit import kernel

LARGEST_BLOCK = 2048
_POSITION_BITS = LARGEST_BLOCK - 1
_CELLS = np.arange(RANKS, dtype=np.float32)
_RANK_LIKENESS = np.maximum(RANK_REACH - abs(_CELLS[:, None] - _CELLS), 0)
P.update(passes=12, heat=0.0, ease=0.0)


def split_by_swaps(
    encoded: Encoded,
    rows: NDArray[np.int64],
    size: int,
    block: int,
    balancer: Balancer,
    rng: np.random.Generator,
) -> NDArray[np.bool_]:
    """Mark `size` of `rows`, taking each run of `block` rows in turn."""
    marked = np.empty(len(rows), np.bool_)
    share = np.float32(size / len(rows))
    sums = np.zeros(encoded.points.shape[1], np.float32)
    products = np.zeros((LEADING, LEADING), np.float32)
    rank_counts = np.zeros((encoded.ranks.shape[1], RANKS), np.float32)
    label_counts = np.zeros((encoded.labels.shape[1], CODES), np.float32)
    buffer = np.empty(block * block, np.float32)

    for start in range(0, len(rows), block):
        stop = min(start + block, len(rows))
        count = stop - start
        points, leading, shrink, ranks, labels = (a.take(rows[start:stop], axis=0) for a in encoded)
        leading *= shrink[:, None]
        ranks, labels = ranks.T.copy(), labels.T.copy()
        ease = (-(-(len(rows) - start) // block)) ** -P["ease"]

        likeness = np.matmul(points, points.T.copy(), out=buffer[: count**2].reshape(count, count))
        _likeness(
            likeness,
            likeness.diagonal().copy(),
            shrink,
            ranks,
            labels,
            np.float32(balancer.energy_weight),
            np.float32(balancer.gaussian_weight),
            np.float32(balancer.mean_weight * ease),
            np.float32(balancer.covariance_weight * ease),
            np.float32(balancer.rank_weight * ease),
            balancer.label_weights * ease,
        )
        chosen = rng.permutation(count) < stop * size // len(rows) - start * size // len(rows)
        excess = balancer.mean_weight * shrink * (points @ sums)
        excess += balancer.covariance_weight * np.einsum("ij,ij->i", leading @ products, leading)
        _add_lookups(excess, balancer.rank_weight * rank_counts @ _RANK_LIKENESS, ranks)
        _add_lookups(excess, balancer.label_weights * label_counts, labels)
        excess *= ease
        excess += likeness @ (chosen - share)
        _swap(likeness, excess, chosen, int(P["passes"]), np.float32(P["heat"]))
        marked[start:stop] = chosen

        surplus = chosen - share
        sums += (surplus * shrink) @ points
        products += (leading.T * surplus) @ leading
        _add_counts(rank_counts, ranks, surplus)
        _add_counts(label_counts, labels, surplus)
    return marked


@kernel
def _add_lookups(
    totals: NDArray[np.float32], table: NDArray[np.float32], cells: NDArray[np.uint8]
) -> None:
    for column in range(len(cells)):
        for row in range(len(totals)):
            totals[row] += table[column, cells[column, row]]


@kernel
def _add_counts(
    table: NDArray[np.float32], cells: NDArray[np.uint8], amounts: NDArray[np.float32]
) -> None:
    for row in range(len(amounts)):
        for column in range(len(cells)):
            table[column, cells[column, row]] += amounts[row]


@kernel
def _likeness(
    matrix: NDArray[np.float32],
    squares: NDArray[np.float32],
    shrink: NDArray[np.float32],
    ranks: NDArray[np.uint8],
    labels: NDArray[np.uint8],
    energy_weight: np.float32,
    gaussian_weight: np.float32,
    mean_weight: np.float32,
    covariance_weight: np.float32,
    rank_weight: np.float32,
    label_weights: NDArray[np.float32],
) -> None:
    """Turn a matrix of inner products into the objective's kernel, in place."""
    count = len(matrix)
    zero, one = np.float32(0), np.float32(1)
    apart = np.empty(count, np.uint8)
    for i in range(count):
        row = matrix[i]
        square, factor = squares[i], shrink[i]
        for j in range(count):
            squared = max(square + squares[j] - row[j] - row[j], zero)
            inner = row[j] * factor * shrink[j]
            # (1 - s/32)**32 is close to exp(-s), and vectorises.
            bell = max(one - squared * np.float32(1 / 32), np.float32(0.25))
            for _ in range(5):
                bell *= bell
            row[j] = (
                gaussian_weight * bell
                - energy_weight * np.sqrt(squared)
                + inner * (mean_weight + covariance_weight * inner)
            )
        for first in range(0, len(ranks), 63):
            for j in range(count):
                apart[j] = 0
            for column in range(first, min(first + 63, len(ranks))):
                cells = ranks[column]
                own = cells[i]
                for j in range(count):
                    gap = np.uint8(max(cells[j], own) - min(cells[j], own))
                    apart[j] += np.uint8(RANK_REACH) - min(gap, np.uint8(RANK_REACH))
            for j in range(count):
                row[j] += rank_weight * np.float32(apart[j])
        for column in range(len(labels)):
            cells = labels[column]
            own = cells[i]
            weight = label_weights[column, own]
            for j in range(count):
                row[j] += weight if cells[j] == own else zero


@kernel
def _swap(
    likeness: NDArray[np.float32],
    excess: NDArray[np.float32],
    chosen: NDArray[np.bool_],
    passes: int,
    heat: np.float32,
) -> None:
    count = len(chosen)
    half, barred = np.float32(0.5), np.float32(1e30)
    entry = np.empty(count, np.float32)
    for j in range(count):
        entry[j] = barred if chosen[j] else half * likeness[j, j]
    for sweep in range(passes):
        swaps = 0
        slack = heat * np.float32(max(0, 1 - sweep / (0.75 * passes)))
        for i in range(count):
            if not chosen[i]:
                continue
            row = likeness[i]
            relief = excess[i] - half * row[i] + slack
            best = np.int32(0)
            for j in range(count):
                gain = np.float32(relief + row[j] - excess[j] - entry[j])
                best = max(best, np.int32(gain.view(np.int32) & ~_POSITION_BITS | j))
            if best <= _POSITION_BITS:
                continue
            partner = best & _POSITION_BITS
            other = likeness[partner]
            for j in range(count):
                excess[j] += other[j] - row[j]
            chosen[i], chosen[partner] = False, True
            entry[i], entry[partner] = half * row[i], barred
            swaps += 1
        if swaps == 0:
            break
