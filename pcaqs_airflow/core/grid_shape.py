"""How many components and bins a grid has: automatically, or by the paper's rules."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.allocation import random_rows, round_shares
from pcaqs_airflow.core.pca import Components
from pcaqs_airflow.core.strata import distinct_cells, quantile_grid

_MOST_AUTOMATIC_BINS = 64
_MOST_AUTOMATIC_COMPONENTS = 4
_CAPPED_VARIANCE = 0.85
_CV_CANDIDATES = (1, 2, 3, 4, 6, 8, 12, 16)
_CV_ROWS, _CV_COLUMNS, _CV_DRAWS = 16_384, 64, 8


@dataclass(frozen=True)
class Preset:
    """Components for a share of variance, held within a range; and bins."""

    variance: float
    least: int
    most: int
    bins: int


PRESETS = {  # The profiles of the paper's Remark 7.
    "efficient": Preset(0.70, 6, 10, 10),
    "representative": Preset(0.90, 12, 15, 15),
    "geometric": Preset(0.95, 12, 20, 25),
    "interpretable": Preset(0.80, 6, 10, 15),
    "large-scale": Preset(0.85, 8, 12, 12),
}


def automatic_shape(variances: NDArray[np.float64], cells: float) -> list[int]:
    """Add bins where they remove the most variance, while the grid has at most `cells` cells."""
    variances = variances[:_MOST_AUTOMATIC_COMPONENTS]
    bins = np.ones(len(variances))
    while True:
        fits = (bins.prod() * (bins + 1) / bins <= cells) & (bins < _MOST_AUTOMATIC_BINS)
        if not fits.any():
            return [int(count) for count in bins if count > 1]
        worth = variances * (bins**-2 - (bins + 1) ** -2) / np.log1p(1 / bins)
        bins[np.argmax(np.where(fits, worth, -1))] += 1


def even_shape(components: int, bins: int | str | None, cells: float) -> list[int]:
    """The same bins on each component: as given, by the paper's rule, or to fill `cells`."""
    if bins == "paper":
        bins = max(components, 15)
    elif bins is None:
        fitting = int(max(cells, 1) ** (1 / max(components, 1)) + 1e-9)
        bins = min(max(fitting, 2), _MOST_AUTOMATIC_BINS)
    return [int(bins)] * components


def count_for_bins(bins: int | str, cells: float) -> int:
    """The most components at which `bins` bins on each still give at most `cells` cells."""
    base = max(15 if bins == "paper" else int(bins), 2)
    return max(int(math.log(max(cells, 1), base) + 1e-9), 1)


def count_for_variance(components: Components, share: float) -> int:
    explained = np.cumsum(components.variances)
    return int(np.searchsorted(explained, share * components.total_variance * (1 - 1e-12))) + 1


def count_by_gap(components: Components) -> int:
    gaps = -np.diff(components.variances)
    return int(np.argmax(gaps)) + 1 if len(gaps) else 1


def count_capped(components: Components) -> int:
    """85% of the variance, but at most a quarter of the columns."""
    quarter = max(int(components.total_variance) // 4, 1)
    return min(count_for_variance(components, _CAPPED_VARIANCE), quarter)


def count_for_preset(components: Components, preset: Preset) -> int:
    return min(max(count_for_variance(components, preset.variance), preset.least), preset.most)


def count_by_cross_validation(
    components: Components,
    pilot: NDArray[np.float32],
    rate: float,
    bins: int | str | None,
    cells: float,
    rng: np.random.Generator,
) -> int:
    """The count whose strata best keep the quantiles of held-out rows' leading scores.

    Cutpoints come from one half of the pilot and are tried on the other, both ways round.
    """
    rows = rng.permutation(pilot.shape[1])[:_CV_ROWS]
    scores = components.scores(pilot.take(rows, axis=1), _CV_COLUMNS)
    candidates = [count for count in _CV_CANDIDATES if count <= len(scores)]
    if len(rows) < 4 or not candidates:
        return 1
    halves = np.array_split(scores, 2, axis=1)
    size = max(round(rate * halves[1].shape[1]), min(64, halves[1].shape[1] // 2))
    errors = [
        sum(
            _quantile_error(fit, held_out, even_shape(count, bins, cells), size, rng)
            for fit, held_out in (halves, halves[::-1])
        )
        for count in candidates
    ]
    return candidates[int(np.argmin(errors))]


def _quantile_error(
    fit: NDArray[np.float64],
    held_out: NDArray[np.float64],
    shape: list[int],
    size: int,
    rng: np.random.Generator,
) -> float:
    grid = quantile_grid(fit, shape, isolate_ties=False)
    _, strata = distinct_cells(grid.bins(held_out[: len(shape)]))
    shares = np.bincount(strata) * (size / len(strata))
    levels = np.linspace(0.1, 0.9, 9)
    truth = np.quantile(held_out, levels, axis=1)
    draws = (random_rows(strata, round_shares(shares, rng), rng) for _ in range(_CV_DRAWS))
    return sum(
        float(((np.quantile(held_out[:, kept], levels, axis=1) - truth) ** 2).sum())
        for kept in draws
    )
