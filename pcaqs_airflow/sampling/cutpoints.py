"""The grid for a job's settings, cut on the pilot."""

from __future__ import annotations

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core import grid_shape
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.core.strata import Grid, quantile_grid
from pcaqs_airflow.sampling.classes import class_quotas
from pcaqs_airflow.sampling.profile import TableProfile

_MOST_AUTOMATIC_CELLS = 1024


def choose_grid(profile: TableProfile, settings: Settings) -> Grid:
    size = int(class_quotas(profile.classes, profile.rows, settings).sum())
    cells = size / _rows_per_stratum(settings)
    if profile.classes and settings.selection == "random":
        cells /= len(profile.classes.counts)
    shape = _shape(profile, settings, size, min(cells, _MOST_AUTOMATIC_CELLS))
    return quantile_grid(
        profile.pilot_scores(len(shape)),
        shape,
        isolate_ties=not (settings.bins or settings.preset),
        neighbours=settings.smoothing or 0,
    )


def settings_that_fit_ceil(size: int) -> str:
    """The ceil rule adds less than a row for each stratum, so these add under a fifth."""
    cells = size / 5
    components = max(min(grid_shape.count_for_bins(3, cells), 3), 1)
    return f"components={components}, bins={max(int(cells ** (1 / components)), 1)}"


def _rows_per_stratum(settings: Settings) -> int:
    """How many sampled rows an automatic stratum should have."""
    if settings.keyed:
        # When a refit moves the strata, about 0.6 / sqrt(this) of the keys change.
        return 128
    return 8 if settings.selection == "random" and settings.allocation == "exact" else 32


def _shape(profile: TableProfile, settings: Settings, size: int, cells: float) -> list[int]:
    components, rule, bins = profile.components, settings.components, settings.bins
    if settings.preset:
        preset = grid_shape.PRESETS[settings.preset]
        count, bins = grid_shape.count_for_preset(components, preset), preset.bins
    elif rule is None and bins is None:
        return grid_shape.automatic_shape(components.variances, cells)
    elif rule is None:
        count = grid_shape.count_for_bins(bins or 2, cells)
    elif isinstance(rule, int):
        count = rule
    elif isinstance(rule, float):
        count = grid_shape.count_for_variance(components, rule)
    elif rule == "gap":
        count = grid_shape.count_by_gap(components)
    elif rule == "capped":
        count = grid_shape.count_capped(components)
    else:
        pilot = profile.encoding.guides_of(profile.pilot.features).numbers
        rng = stream(settings.seed, "cross-validation")
        count = grid_shape.count_by_cross_validation(
            components, pilot, size / profile.rows, bins, cells, rng
        )
    return grid_shape.even_shape(min(count, len(components.variances)), bins, cells)
