"""How many rows each group gives, and what the gate must be told about that."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.allocation import Counts, ceil_rule, proportional
from pcaqs_airflow.core.design import Design
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.core.strata import Grid, classes_of, distinct_cells
from pcaqs_airflow.sampling.classes import class_quotas
from pcaqs_airflow.sampling.cutpoints import settings_that_fit_ceil
from pcaqs_airflow.sampling.profile import TableProfile
from pcaqs_airflow.sampling.stratify import Strata


@dataclass(frozen=True)
class Quotas:
    """The rows that each group gives.

    Attributes:
        groups: The rows to keep of each group in `Strata.tallies`.
        classes: The rows to keep of each class.
        probabilities: Each stratum's chance for a row, if chances can differ.
    """

    groups: Counts
    classes: Counts
    probabilities: NDArray[np.float64] | None
    design: Design


def set_quotas(profile: TableProfile, grid: Grid, strata: Strata, settings: Settings) -> Quotas:
    by_class = class_quotas(profile.classes, profile.rows, settings)
    size, classes = int(by_class.sum()), classes_of(strata.cells)
    rate = settings.rate or size / profile.rows
    ceil = settings.allocation == "ceil"
    if ceil:
        groups = ceil_rule(strata.counts, rate)
    elif settings.selection == "random":
        groups = proportional(strata.counts, classes, by_class, stream(settings.seed, "strata"))
    else:
        groups = by_class

    probabilities = in_pilot = None
    if ceil:
        probabilities = groups / strata.counts
        cells, index = distinct_cells(grid.bins(profile.pilot_scores(len(grid.cuts))))
        places = np.searchsorted(strata.cells, cells).clip(max=len(strata.cells) - 1)
        in_pilot = probabilities[places][index]
    elif settings.weighted and profile.classes:
        rates = by_class / profile.classes.counts
        probabilities, in_pilot = rates[classes], rates[profile.pilot_classes]

    design = Design(
        rows=int(groups.sum()),
        rate=rate,
        weight_column=settings.weight_column if settings.weighted else None,
        pilot_probabilities=in_pilot,
        notes=_notes_on_empty_classes(profile, by_class),
        fitting_settings=settings_that_fit_ceil(size) if ceil else None,
    )
    return Quotas(groups, by_class, probabilities, design)


def _notes_on_empty_classes(profile: TableProfile, quotas: Counts) -> tuple[str, ...]:
    """Such classes are rare ones, which may be people's names, so none is named."""
    if profile.classes is None or quotas.all():
        return ()
    lost = profile.classes.counts[quotas == 0]
    return (
        f"{len(lost):,} of the {len(quotas):,} classes of {', '.join(profile.classes.columns)} "
        f"({lost.sum():,} source rows) got no row. Set min_per_class=1 to keep every class.",
    )
