"""Choose the bins from the pilot. They share no bin or direction with the sampler."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.fidelity.bins import Bins, Projections, Space, column_cells, null_counts

_STREAM = 0x6A7E  # Keeps these draws apart from the sampler's, which have the same seed.
_QUANTILE_BINS = 23  # A prime, so that no sampler's bins line up with these.
_ATOM_SHARE = 0.01
_MOST_ATOMS = 40
_ATOM_MARGIN = 1e-3
_LEAST_CORRELATION = 0.1
_MOST_INDICATORS = 64
_LEAST_DIRECTIONS, _MOST_DIRECTIONS = 56, 128
_SPREAD_RANGE = (0.25, 16.0)  # In units of the typical spread along a projection.
_BIN_ROWS, _SHAPE_ROWS, _BANDWIDTH_ROWS = 16_384, 4096, 1024


def choose_bins(
    pilot: Features, identifiers: NDArray[np.bool_], most_codes: int, seed: int
) -> Bins:
    """`identifiers` marks the number columns that distances ignore."""
    rng = np.random.default_rng([seed, _STREAM])
    order = rng.permutation(len(pilot))
    edges = _edges(pilot.numbers.take(np.sort(order[:_BIN_ROWS]), axis=1))
    width = max(edges.shape[1] + 2, most_codes)
    some = pilot.take(order[:_SHAPE_ROWS])
    cells = column_cells(some, edges)
    space = _space(pilot, identifiers)
    projections = _projections(space.points(some), rng)
    return Bins(edges, width, *_pairs(cells), int(null_counts(cells).min()), space, projections)


def squared_distances(
    left: NDArray[np.floating], right: NDArray[np.floating]
) -> NDArray[np.float64]:
    """Between the points of two (dimensions, rows) arrays."""
    left, right = left.astype(np.float64), right.astype(np.float64)
    squares = (-2 * left.T) @ right
    squares += np.square(left).sum(axis=0)[:, None]
    squares += np.square(right).sum(axis=0)
    return np.maximum(squares, 0, out=squares)


def _edges(numbers: NDArray[np.float32]) -> NDArray[np.float32]:
    found = [_column_edges(values[~np.isnan(values)]) for values in np.sort(numbers, axis=1)]
    most = 4 * math.ceil(max(map(len, found), default=0) / 4)  # The kernel takes four at a time.
    edges = np.full((len(found), most), np.inf, np.float32)
    for out, column in zip(edges, found, strict=True):
        out[: len(column)] = column
    return edges


def _column_edges(ordered: NDArray[np.float32]) -> NDArray[np.float32]:
    """Quantile cuts, and a tight bin around each common value, so that any change to it shows."""
    if not len(ordered):
        return ordered
    starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
    values, counts = ordered[starts], np.diff(starts, append=len(ordered))
    common = np.flatnonzero(counts >= max(2, _ATOM_SHARE * len(ordered)))
    atoms = common[np.argsort(-counts[common], kind="stable")[:_MOST_ATOMS]]
    gaps = np.diff(values)
    gaps = np.r_[gaps[:1], gaps, gaps[-1:]] if len(gaps) else np.ones(2, np.float32)
    margins = np.float32(_ATOM_MARGIN) * gaps
    below = values[atoms] - margins[atoms]
    above = np.maximum(values[atoms] + margins[atoms + 1], np.nextafter(values[atoms], np.inf))

    counts[atoms] = 0
    running = np.cumsum(counts)
    bins = min(_QUANTILE_BINS, math.ceil(2 * _QUANTILE_BINS * running[-1] / len(ordered)))
    last = np.searchsorted(running, running[-1] * np.arange(1, bins) / bins)
    last = last[last < len(values) - 1]
    return np.unique(np.r_[below, above, values[last + 1] - gaps[last + 1] / 2])


def _pairs(cells: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Split each column as evenly as it allows, and pair it with the one that it follows most."""
    rows = cells.shape[1]
    splits = np.array(
        [np.abs(np.cumsum(np.bincount(column)) - rows / 2).argmin() for column in cells], np.uint8
    )
    high = (cells > splits[:, None]).astype(np.float32)
    high -= high.mean(axis=1, keepdims=True)
    high /= np.maximum(np.linalg.norm(high, axis=1, keepdims=True), 1e-6)
    strength = np.abs(high @ high.T)
    np.fill_diagonal(strength, 0)
    columns = np.flatnonzero(strength.max(axis=1) > _LEAST_CORRELATION)
    pairs = np.sort(np.column_stack([columns, strength.argmax(axis=1)[columns]]), axis=1)
    return splits, np.unique(pairs, axis=0)


def _space(pilot: Features, identifiers: NDArray[np.bool_]) -> Space:
    varies = np.fmax.reduce(pilot.numbers, axis=1) > np.fmin.reduce(pilot.numbers, axis=1)
    numbers = np.flatnonzero(varies & ~identifiers)
    fills, factors = np.empty((2, len(numbers)), np.float32)
    for axis, values in enumerate(pilot.numbers[column] for column in numbers):
        present = values[~np.isnan(values)].astype(np.float64)
        fills[axis] = present.mean()
        factors[axis] = 1 / max(present.std() * math.sqrt(len(present) / len(values)), 1e-20)
    indicators = np.empty((0, 2), np.int64)
    if not len(numbers) and len(pilot.codes):
        shares = np.array([np.bincount(codes, minlength=256) for codes in pilot.codes]) / len(pilot)
        variances = (shares * (1 - shares)).ravel()
        chosen = np.argsort(-variances, kind="stable")[:_MOST_INDICATORS]
        indicators = np.column_stack(np.divmod(chosen[variances[chosen] > 0], 256))
    return Space(numbers, fills, factors, indicators)


def _projections(points: NDArray[np.float32], rng: np.random.Generator) -> Projections:
    directions = _directions(len(points), rng)
    projected = directions @ points
    centres = np.sort(projected, axis=1)[:, points.shape[1] // 2]
    spreads = 2.5 * np.abs(projected - centres[:, None]).mean(axis=1)
    half = min(_BANDWIDTH_ROWS, points.shape[1]) // 2
    squares = squared_distances(points[:, :half], points[:, half : 2 * half + 1])
    lengths = np.square(points[:, :half]).sum(axis=0)[:, None]
    squares = squares[squares > 1e-12 * lengths + 1e-24]  # Repeated rows would make the median 0.
    bandwidth = np.median(squares) if len(squares) else 2 * max(len(points), 1)
    # Neither wild values nor a mass of equal rows may decide how fine the slots are.
    typical = math.sqrt(bandwidth / (2 * max(len(points), 1)))
    spreads = spreads.clip(*(typical * bound for bound in _SPREAD_RANGE))
    return Projections(directions, centres.copy(), spreads, float(1 / bandwidth))


def _directions(dimensions: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Whole orthogonal bases where they are affordable: each sees a shift in mean exactly."""
    if dimensions < 2:
        return np.ones((dimensions, dimensions), np.float32)
    size = min(dimensions, _MOST_DIRECTIONS)
    sets = min(math.ceil(_LEAST_DIRECTIONS / size), 12)
    bases = np.linalg.qr(rng.standard_normal((sets, dimensions, size))).Q
    return np.ascontiguousarray(np.concatenate(bases.transpose(0, 2, 1)), np.float32)
