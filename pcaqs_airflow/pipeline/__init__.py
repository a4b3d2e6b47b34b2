"""The six stages. Each is safe to retry, and runs without Airflow."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from pcaqs_airflow.config import STAGES
from pcaqs_airflow.engines import in_use
from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.pipeline.job import Job

__all__ = ["Job", "StageRunner", "run_job", "run_stage"]

StageRunner = Callable[[Job, str], dict[str, Any]]


def run_stage(job: Job, stage: str) -> dict[str, Any]:
    """Run one of STAGES, and return the run's reference with that stage's facts."""
    # Imported by name, so that a task loads its own libraries and no other stage's.
    function = getattr(import_module(f"{__name__}.{stage}"), stage)
    try:
        with in_use(job.engine):
            return function(job)
    except PcaqsError as error:
        with suppress(Exception):  # A workdir that cannot be written must not hide the cause.
            job.run.mark_failed(str(error))
        raise


def run_job(job: Job, run: StageRunner = run_stage) -> dict[str, Any]:
    """Run every stage, and return the last one's result."""
    job.settings.require_whole_job()
    try:
        with in_use(job.engine):
            return [run(job, stage) for stage in STAGES][-1]
    except BaseException:
        with suppress(Exception):  # A retry starts from the first stage, so nothing needs them.
            job.run.remove_source_rows()
        raise
