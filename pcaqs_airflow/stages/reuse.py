"""The published run's PCA and cutpoints, which keep strata still from one refresh to the next."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pcaqs_airflow.core.pca import Components
from pcaqs_airflow.core.strata import Grid
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.sampling.survey import Survey
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.stages.artifacts import GRID, SURVEY
from pcaqs_airflow.stages.job import Job
from pcaqs_airflow.tables.encoding import Encoding

log = logging.getLogger(__name__)

_GRID_OPTIONS = ("components", "bins", "preset", "smoothing", "rate", "rows", "selection")


@dataclass(frozen=True)
class ReusedGrid:
    grid: Grid
    options: dict[str, Any]

    def suits(self, settings: Settings) -> bool:
        return self.options == _grid_options(settings.public())


@dataclass(frozen=True)
class EarlierFit:
    survey: Survey
    grid: ReusedGrid

    def components_for(self, encoding: Encoding) -> Components | None:
        """The same map from values to scores, in this run's units. None if the columns differ."""
        before, now = self.survey.encoding.guides().numbers, encoding.guides().numbers
        places = {column.label: place for place, column in enumerate(before)}
        if places.keys() != {column.label for column in now}:
            log.warning("The guiding columns have changed, so the PCA is fitted anew")
            return None
        order = np.array([places[column.label] for column in now], np.int64)
        ratios = np.array([before[i].scale / new.scale for i, new in zip(order, now, strict=True)])
        shifts = np.array(
            [(before[i].centre - new.centre) / new.scale for i, new in zip(order, now, strict=True)]
        )
        old = self.survey.components
        return replace(
            old,
            axes=np.ascontiguousarray(old.axes[:, order]),
            means=old.means[order] * ratios + shifts,
            factors=old.factors[order] / ratios,
        )


def earlier_fit(job: Job) -> EarlierFit | None:
    if not job.settings.destination:
        raise SettingsError("reuse needs destination in the first task, to find the published run.")
    run = job.published_run()
    if run and (fit := run.manifest("fit_pca")) and (cut := run.manifest("compute_cutpoints")):
        log.info("Reusing the PCA and cutpoints of %s", run.name)
        grid = ReusedGrid(run.load(cut, GRID, Grid), _grid_options(cut.options))
        return EarlierFit(run.load(fit, SURVEY, Survey), grid)
    log.info("The workdir has no published run to reuse, so the PCA is fitted anew")
    return None


def _grid_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.get(name) for name in _GRID_OPTIONS}
