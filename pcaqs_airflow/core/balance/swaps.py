"""The thorough split: within blocks of neighbours, anneal by swapping rows between the parts."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.effort import LARGEST_BLOCK, Detail, Search
from pcaqs_airflow.core.balance.kernel_matrix import (
    Ledger,
    add_number_kernel,
    fill_kernel_matrix,
    nearby_excess,
)
from pcaqs_airflow.core.balance.objective import Objective
from pcaqs_airflow.core.balance.ordering import Levels
from pcaqs_airflow.core.jit import kernel

_POSITION_MASK = LARGEST_BLOCK - 1

# Temperatures, relative to the cost of swapping a row with its nearest neighbour.
_HOT, _COOL, _COLD = 0.12, 0.04, 0.02
# Differences in cost below this are left to chance. Otherwise a search that has balanced all it can
# would go on to optimise rounding errors, and find the same pattern for every seed.
_LEAST_HEAT = 1e-3
_RELAXATION = (
    0.22  # The share of their weight that the smooth terms keep while a block is annealed.
)
_POLISH_SHARE = 0.15  # The share of the passes that polish the last block.
_GREEDY_PASSES = 2
_NOISE_STRIDE = 7919  # A prime, so that each offer sees another window of the same noise.


def halve_by_swaps(
    objective: Objective,
    rows: NDArray[np.int64],
    levels: Levels,
    search: Search,
    rng: np.random.Generator,
) -> NDArray[np.bool_]:
    """Mark half of each level of `rows`. Each block offsets the imbalance of the blocks before it.

    The Gaussian kernel, means and covariances make every swap costly, and so freeze a search
    early, although a few swaps can balance them. Blocks are therefore annealed with less weight on
    those terms. Nothing will offset the last block, so it is then polished under the full weights.
    """
    objective.run_guides(rows)
    weights, scales = objective.geometry.weights, levels.scales(rows)
    unequal = scales.min() < scales.max()
    share = np.float32(len(rows) // 2 / len(rows))
    surplus = np.empty(len(rows), np.float32)
    buffer = np.empty(search.block**2, np.float32)
    relaxed = weights.times(1, *[_RELAXATION] * 3, 1)
    polish = int(_POLISH_SHARE * search.passes)
    stages = [
        (relaxed, _cooling(_HOT, _COOL, search.passes - polish)),
        (weights, _cooling(_COOL, _COLD, polish)),
    ]

    for start in range(0, len(rows), search.block):
        stop = min(start + search.block, len(rows))
        count, level = stop - start, levels.of_row[rows[start:stop]]
        # A tie goes to the later row of a block, so the order inside each level must be random.
        places = start + np.lexsort((rng.random(count), level))
        spans = np.array([level.searchsorted(level), level.searchsorted(level, "right")], np.uint32)
        block, scale = objective.block(rows[places], Detail.MODELS), scales[places]
        if not start:
            ledger = Ledger(block, objective)
        matrix = buffer[: count**2].reshape(count, count)
        recent = slice(max(0, start - search.lookback), start)

        chosen = np.arange(count) % 2 == 1
        for stage, temperatures in stages if stop == len(rows) else stages[:1]:
            if stage is relaxed or unequal:
                fill_kernel_matrix(block, objective, stage, matrix)
            else:
                rest = weights.times(0, *[1 - _RELAXATION] * 3, 0)
                add_number_kernel(block, objective, rest, matrix)
            excess = np.matmul(matrix, (chosen - share) * scale)
            if start:
                excess += ledger.excess(block, stage)
            if start and search.lookback:
                excess += nearby_excess(block, rows[recent], surplus[recent], objective, stage)
            if unequal:
                matrix *= scale
                matrix *= scale[:, None]
            noise = rng.standard_exponential(2 * count, np.float32)
            _anneal(matrix, excess * scale, chosen, spans, temperatures, noise)
        surplus[places] = (chosen - share) * scale
        if stop < len(rows):
            ledger.add(block, surplus[places])
    return surplus > 0


def _cooling(first: float, last: float, passes: int) -> NDArray[np.float32]:
    falling = np.linspace(last, first, max(passes - _GREEDY_PASSES, 0), dtype=np.float32)[::-1]
    return np.concatenate([falling, np.zeros(_GREEDY_PASSES, np.float32)])


@kernel
def _anneal(
    matrix: NDArray[np.float32],
    excess: NDArray[np.float32],
    chosen: NDArray[np.bool_],
    spans: NDArray[np.uint32],
    temperatures: NDArray[np.float32],
    noise: NDArray[np.float32],
) -> None:
    """Swap each chosen row with the partner that helps most, as seen through cooling noise.

    `spans` (2, rows) has the start and the end of the rows that each row may be swapped with.
    `excess` is `matrix @ surplus`, and is kept so. Minima and maxima are taken over the floats'
    bits, which order positive floats as their values do, because only integer ones vectorise.
    """
    count = len(chosen)
    barred = np.float32(1e30)
    own = np.empty(count, np.float32)
    entry_cost = np.empty(count, np.float32)
    for i in range(count):
        own[i] = entry_cost[i] = np.float32(0.5) * matrix[i, i]

    nearest = np.empty(count, np.float32)
    for i in range(count):
        row, least = matrix[i], np.float32(barred).view(np.int32)
        entry_cost[i] = barred
        for j in range(np.uint64(spans[0, i]), np.uint64(spans[1, i])):
            least = min(least, np.float32(abs(own[i] + entry_cost[j] - row[j])).view(np.int32))
        entry_cost[i] = own[i]
        nearest[i] = np.int32(least).view(np.float32) if spans[1, i] > spans[0, i] + 1 else 0
    for i in range(count):
        entry_cost[i] = barred if chosen[i] else own[i]

    # Even out the heat, but not for repeated rows, which would only trade places with their twins.
    typical = nearest.mean()
    for i in range(count):
        nearest[i] = min(0.6 * nearest[i] + 0.4 * typical, 8 * nearest[i])

    offset = 0
    for temperature in temperatures:
        for i in range(count):
            if not chosen[i]:
                continue
            offset = (offset + _NOISE_STRIDE) % count
            row, luck = matrix[i], noise[offset:]
            relief = excess[i] - own[i]
            heat = max(temperature * nearest[i], np.float32(_LEAST_HEAT))
            best = np.int32(0)  # The gain, with the partner's position in its lowest bits.
            for j in range(np.uint64(spans[0, i]), np.uint64(spans[1, i])):
                gain = np.float32(relief + row[j] - excess[j] - entry_cost[j] + heat * luck[j])
                best = max(best, np.int32(gain.view(np.int32) & ~_POSITION_MASK | np.int64(j)))
            if best > _POSITION_MASK:
                partner = best & _POSITION_MASK
                other = matrix[partner]
                for j in range(count):
                    excess[j] += other[j] - row[j]
                chosen[i], chosen[partner] = False, True
                entry_cost[i], entry_cost[partner] = own[i], barred
