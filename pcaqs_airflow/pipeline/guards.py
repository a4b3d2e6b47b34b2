"""What a job may not write over, and what would fail late on a cluster."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from pcaqs_airflow.engines.spark_limit import check_driver_can_take
from pcaqs_airflow.errors import DestinationError, SettingsError
from pcaqs_airflow.io.sink import ExistingOutput, PublicationMarker
from pcaqs_airflow.io.source import Source
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.redaction import redact


def check_source_is_spared(job: Job, source: Source) -> None:
    settings = job.settings
    named = redact(settings.require("source"))
    if source.covers(job.run.location):
        raise SettingsError(
            f"workdir {job.run.workdir} lies inside the source {named}, so the next run would "
            "read this one's files. Choose a workdir outside it."
        )
    if settings.destination and source.covers(job.sink.place):
        raise DestinationError(
            f"destination {redact(settings.destination)} is, or lies inside, the source {named}. "
            "Publish somewhere else."
        )


def check_may_replace(job: Job, existing: ExistingOutput | None) -> None:
    if existing and not existing.marker and not job.settings.overwrite:
        raise DestinationError(
            f"destination {redact(job.settings.require('destination'))} holds data that this "
            "product did not write. Choose another, or set overwrite to replace it."
        )


def is_superseded(job: Job, own: PublicationMarker, held: PublicationMarker) -> bool:
    """Whether the sample `own` must leave the published one in place."""
    return held.moment > own.moment and not (job.settings.overwrite and is_postdated(held, own))


def is_postdated(held: PublicationMarker, own: PublicationMarker) -> bool:
    """Whether only the held sample is dated further ahead than clocks and time zones explain."""
    return own.moment <= datetime.now(UTC) + timedelta(days=1) < held.moment


def check_executors_see_workdir(job: Job) -> None:
    """Otherwise this would show only after the first read of the whole source."""
    if job.settings.engine == "spark" and job.run.location.is_local:
        list(job.engine.map(str, [[job.run.location]], "Finding the workdir"))


def check_fits_one_file(job: Job, rows: float, columns: int) -> None:
    remedy = "Publish to a Delta or Iceberg table, or take fewer rows."
    check_driver_can_take(job.settings, rows, columns, "Writing the sample as one file", remedy)
