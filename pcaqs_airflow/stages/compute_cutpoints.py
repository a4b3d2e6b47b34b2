"""Stage 2: choose components and bins, and cut them at quantiles. The source is not read."""

from __future__ import annotations

import logging
from typing import Any

from pcaqs_airflow.core.strata import Grid, rank_error
from pcaqs_airflow.sampling.cutpoints import choose_grid
from pcaqs_airflow.stages.artifacts import GRID, REUSED_GRID, load_survey
from pcaqs_airflow.stages.job import Job, StageAttempt
from pcaqs_airflow.stages.reuse import ReusedGrid

log = logging.getLogger(__name__)


def compute_cutpoints(job: Job) -> dict[str, Any]:
    attempt = job.begin("compute_cutpoints")
    survey = load_survey(attempt)
    grid = _reused_grid(attempt) or choose_grid(survey, job.settings)
    components = survey.components
    explained = components.variances[: len(grid.cuts)].sum() / max(components.total_variance, 1)
    if grid.cuts:
        shape = " x ".join(map(str, grid.shape))
        log.info(
            "Strata: %s bins, on components with %.0f%% of the variance", shape, 100 * explained
        )
    facts = {
        "bins": grid.shape,
        "variance_explained": round(float(explained), 4),
        "rank_error": round(rank_error(len(survey.pilot.features), survey.rows), 5),
    }
    return attempt.finish(facts, [attempt.shelf.put(GRID, grid)])


def _reused_grid(attempt: StageAttempt) -> Grid | None:
    if not attempt.earlier["fit_pca"].facts["reused"]:
        return None
    earlier = attempt.load("fit_pca", REUSED_GRID, ReusedGrid)
    if earlier.suits(attempt.job.settings):
        return earlier.grid
    log.warning("The size or the grid's settings have changed, so the cutpoints are found anew")
    return None
