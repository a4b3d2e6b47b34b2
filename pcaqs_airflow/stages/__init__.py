"""The six stages. Each is safe to retry, and runs without Airflow."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import Any

from pcaqs_airflow.engines import in_use
from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.stages.job import Job

__all__ = ["Job", "run_job", "run_stage"]


def run_stage(job: Job, stage: str) -> dict[str, Any]:
    """Run one of STAGES, and return the run's reference with that stage's facts."""
    # Imported by name, so that a task loads its own libraries and no other stage's.
    function = getattr(import_module(f"{__name__}.{stage}"), stage)
    try:
        with in_use(job.engine):
            return function(job)
    except PcaqsError:
        with suppress(Exception):  # A workdir that cannot be written must not hide the cause.
            job.run.mark_failed()
        raise


def run_job(job: Job) -> dict[str, Any]:
    """Run every stage, and return the last one's result."""
    job.settings.require("destination")
    job.settings.require_size()
    with in_use(job.engine), ThreadPoolExecutor(1, "pcaqs-import") as background:
        run_stage(job, "fit_pca")
        run_stage(job, "compute_cutpoints")
        # Great Expectations takes seconds to import, which the scans can hide. By now they have
        # imported all that they need, so no two threads load one library; but smoothing has not.
        if not job.settings.smoothing:
            background.submit(import_module, f"{__name__}.validate")
        run_stage(job, "assign_strata")
        run_stage(job, "sample")
        background.shutdown()
        run_stage(job, "validate")
        return run_stage(job, "publish")
