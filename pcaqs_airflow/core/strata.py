"""Composite strata: the cells of a quantile grid on the leading components, within classes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[np.bytes_]
"""Strata as byte strings: four bytes of class, then a byte for each bin. They cannot overflow."""

_CLASS_BYTES = 4
_SMOOTHING_ANCHORS = 8192


@dataclass(frozen=True)
class Grid:
    """For each component, its increasing cutpoints. Bins are half-open: [cut, next cut).

    Attributes:
        anchors: With smoothing, the scores of the rows that vote, as (components, rows).
        neighbours: How many of the nearest anchors vote on a row's bins.
    """

    cuts: list[NDArray[np.float64]]
    anchors: NDArray[np.float64] | None = None
    neighbours: int = 0

    @property
    def shape(self) -> list[int]:
        return [len(cuts) + 1 for cuts in self.cuts]

    def bins(self, scores: NDArray[np.float64]) -> NDArray[np.uint8]:
        """Each row's bin on each component, as (components, rows)."""
        if self.anchors is None:
            return self._plain_bins(scores)
        from scipy.stats import mode
        from sklearn.neighbors import NearestNeighbors

        search = NearestNeighbors(n_neighbors=self.neighbours).fit(self.anchors.T)
        nearest = search.kneighbors(scores.T, return_distance=False)
        votes = self._plain_bins(self.anchors)[:, nearest]
        return np.asarray(mode(votes, axis=2).mode, np.uint8)

    def _plain_bins(self, scores: NDArray[np.float64]) -> NDArray[np.uint8]:
        bins = np.zeros((len(self.cuts), scores.shape[1]), np.uint8)
        for cuts, values, out in zip(self.cuts, scores, bins, strict=True):
            for cut in cuts:
                out += values >= cut
        return bins


def quantile_grid(
    scores: NDArray[np.float64], shape: Sequence[int], *, isolate_ties: bool, neighbours: int = 0
) -> Grid:
    """Cut component j of `scores` into `shape[j]` bins of equal counts, or fewer where it ties.

    With `isolate_ties`, a value that fills a whole bin gets a bin to itself. Otherwise it shares
    one with the values above it, as the paper's half-open bins have it.
    """
    cuts = []
    for values, bins in zip(scores, shape, strict=False):
        edges = np.quantile(values, np.arange(bins + 1) / bins)
        inner = edges[1:-1].copy()
        if isolate_ties:
            tied = inner == edges[:-2]
            inner[tied] = np.nextafter(inner[tied], np.inf)
        cuts.append(np.unique(inner))
    if not (neighbours and cuts):
        return Grid(cuts)
    anchors = scores[: len(cuts), :: math.ceil(scores.shape[1] / _SMOOTHING_ANCHORS)].copy()
    return Grid(cuts, anchors, min(neighbours, anchors.shape[1]))


def rank_error(pilot_rows: int, rows: int) -> float:
    """How far any cutpoint's true rank may be from its aim, at 99% confidence (the DKW bound)."""
    return 0.0 if pilot_rows >= rows else math.sqrt(math.log(2 / 0.01) / (2 * pilot_rows))


def distinct_cells(
    bins: NDArray[np.uint8], classes: NDArray[np.integer] | None = None
) -> tuple[Cells, NDArray[np.int64]]:
    """The occupied strata in lexicographic order, and each row's index among them."""
    rows = bins.shape[1]
    classes = np.zeros(rows, np.int64) if classes is None else classes
    index, span = classes.astype(np.int64), int(classes.max()) + 1
    for digits in bins:
        radix = int(digits.max()) + 1
        if span * radix >= 2**62:
            index, span = _renumber(index, span)
        index *= radix
        index += digits
        span *= radix
    index, span = _renumber(index, span)
    example = np.empty(span, np.int64)
    example[index] = np.arange(rows)
    class_bytes = classes[example].astype(">u4").view(np.uint8).reshape(span, _CLASS_BYTES)
    spelled = np.ascontiguousarray(np.hstack([class_bytes, bins[:, example].T]))
    return spelled.view(f"S{spelled.shape[1]}").ravel(), index


def classes_of(cells: Cells) -> NDArray[np.int64]:
    return cells.astype(f"S{_CLASS_BYTES}").view(">u4").astype(np.int64)


def _renumber(index: NDArray[np.int64], span: int) -> tuple[NDArray[np.int64], int]:
    """Close the gaps between the numbers in use, keeping their order."""
    if span > 4 * len(index):
        used, index = np.unique(index, return_inverse=True)
        return index, len(used)
    ranks = np.cumsum(np.bincount(index, minlength=span) > 0)
    return (ranks - 1)[index], int(ranks[-1])
