"""Choose where to cut each number column."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.fidelity.binning import EDGES_AT_ONCE

Floats = NDArray[np.float32]

_QUANTILE_BINS = 23  # A prime, so that no sampler's bins line up with these.
_COMMON_SHARE, _MOST_COMMON = 0.01, 40
_MARGIN = 1e-3
_GRID_STEPS = 32
_OUTER_STEPS = 1.3 ** np.arange(36)  # These reach 300 times the pilot's range.
_LEAST_ROWS_FOR_GAPS = 200


def choose_edges(numbers: Floats, growing: NDArray[np.bool_]) -> tuple[Floats, NDArray[np.bool_]]:
    """Return `Bins.edges`, and the cells that are cut around one common value.

    Args:
        numbers: (number columns, rows) A pilot, in the source's order.
        growing: The columns in which later rows are expected to pass the pilot's range.
    """
    found = [
        _column_edges(values[~np.isnan(values)], bool(grows))
        for values, grows in zip(numbers, growing, strict=True)
    ]
    most = max((len(cuts) for cuts, _ in found), default=0)
    edges = np.full((len(found), EDGES_AT_ONCE * math.ceil(most / EDGES_AT_ONCE)), np.inf, "f4")
    single = np.zeros((len(found), edges.shape[1] + 2), bool)
    for column, (cuts, common) in enumerate(found):
        edges[column, : len(cuts)] = cuts
        single[column, 1 + np.searchsorted(cuts, common, "right")] = True
    return edges, single


def _column_edges(present: Floats, grows: bool) -> tuple[Floats, Floats]:
    """Quantile cuts, and a tight bin around each common value, so that any change to it shows."""
    if not len(present):
        return present, present
    values, counts = np.unique(present, return_counts=True)
    common = np.flatnonzero(counts >= max(2, _COMMON_SHARE * len(present)))
    common = common[np.argsort(-counts[common], kind="stable")[:_MOST_COMMON]]
    gaps = np.diff(values)
    gaps = np.r_[gaps[:1], gaps, gaps[-1:]] if len(gaps) else np.ones(2, np.float32)
    margins = np.float32(_MARGIN) * gaps
    below = values[common] - margins[common]
    above = np.maximum(values[common] + margins[common + 1], np.nextafter(values[common], np.inf))

    ends = values[np.searchsorted(np.cumsum(counts), np.array([0.01, 0.99]) * len(present))]
    counts[common] = 0
    running = np.cumsum(counts)
    bins = min(_QUANTILE_BINS, math.ceil(2 * _QUANTILE_BINS * running[-1] / len(present)))
    last = np.searchsorted(running, running[-1] * np.arange(1, bins) / bins)
    last = last[last < len(values) - 1]
    cuts = np.r_[below, above, values[last + 1] - gaps[last + 1] / 2]

    if len(present) >= _LEAST_ROWS_FOR_GAPS:
        # A pilot from a few chunks misses whole ranges of a column that follows the rows' order.
        grows = grows or _is_clustered(present, np.sort(cuts))
        step = float(ends[1] - ends[0]) / _GRID_STEPS or 1.0
        if grows or not len(common):
            # An irrational offset keeps the grid away from whole numbers and other round values.
            grid = ends[0] + step * (np.arange(_GRID_STEPS) + math.sqrt(0.2))
            widths = np.r_[0, np.diff(values), 0][np.searchsorted(values, grid)]
            cuts = np.r_[cuts, grid[widths > 2 * step]]
        if grows:
            offsets = step * math.sqrt(1.1) * _OUTER_STEPS
            cuts = np.r_[cuts, values[0] - offsets, values[-1] + offsets]
    return np.unique(cuts.astype(np.float32)), values[common]


def _is_clustered(present: Floats, cuts: Floats) -> bool:
    """Whether neighbouring rows are much more alike than distant ones."""
    rows = np.arange(0, len(present) - 1, len(present) // 512 + 1)
    here, beside = np.searchsorted(cuts, present[rows]), np.searchsorted(cuts, present[rows + 1])
    distant = np.roll(here, len(here) // 3)
    return bool(4 * np.abs(here - beside).sum() < np.abs(here - distant).sum())
