"""What a job may not write over, and what would fail late on a cluster."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from pcaqs_airflow.config import SamplingConfig, SourceConfig
from pcaqs_airflow.engines.spark_limit import check_driver_can_take
from pcaqs_airflow.errors import DestinationError, SettingsError
from pcaqs_airflow.io.sink import ExistingOutput, PublicationMarker
from pcaqs_airflow.io.source import Source
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.runs.folder import RunFolder
from pcaqs_airflow.runs.identity import Definition
from pcaqs_airflow.runs.publications import publications
from pcaqs_airflow.storage import Location, locate

# A partition with fewer sampled rows than this can be missing from the next sample by chance.
_FEW_ROWS = 10


def check_source_is_spared(job: Job, source: Source) -> None:
    """Raise if the run's own files, or the sample, would land in the source or remove it."""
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
    if settings.partition_by and isinstance(folder := job.sink.place, Location):
        prefix = f"{folder.scheme}://" if folder.scheme else ""
        is_alike = (
            named.startswith(prefix) if prefix else "://" not in named.removeprefix("file://")
        )
        others = [job.run.location, *([locate(named, job.connections)] if is_alike else [])]
        if any(map(folder.contains, others)):
            raise DestinationError(
                f"The source or the workdir lies inside the destination {folder}. "
                "Choose a folder for the sample alone."
            )


def check_may_replace(job: Job, existing: ExistingOutput | None) -> None:
    """Raise if replacing a table, or some of its partitions, would lose what is not this job's."""
    if existing and job.settings.replace == "partitions" and existing.markers:
        return  # Which partitions the run replaces is known only when it publishes.
    check_is_ours(job, existing, source_id(job))


def check_is_ours(job: Job, existing: ExistingOutput | None, source: str | None) -> None:
    """Raise unless this job, with the source `source`, published all the existing rows."""
    if not existing or job.settings.overwrite:
        return
    if existing.added_columns:
        held = f"the column {existing.added_columns[0]!r}, which was added after the last sample"
    elif not existing.marker or _has_other_rows(job, existing.marker, existing.rows):
        held = "data that this product did not write"
    elif other := next((m for m in existing.markers if _is_other_jobs(job, m, source)), None):
        held = f"another job's sample, of another source (run {other.run})"
    else:
        return
    raise DestinationError(
        f"destination {redact(job.settings.require('destination'))} holds {held}. "
        "Choose another, or set overwrite to replace it."
    )


def check_erases_no_partitions(job: Job, existing: ExistingOutput | None) -> None:
    """A job that samples one day must not remove the other days, unless `replace` says so."""
    settings, erased = job.settings, existing.erased if existing else ()
    if not (existing and erased) or settings.replace:
        return
    if settings.incremental and sum(erased) < existing.rows:
        return  # The sample follows its source, which has lost some partitions.
    if settings.overwrite and existing.marker is None and not existing.markers:
        return  # None of it is ours, and `overwrite` is the consent to replace such a table.
    if max(erased) >= _FEW_ROWS or 2 * sum(erased) >= existing.rows:
        raise DestinationError(
            f"The sample has no rows for {len(erased):,} of the partitions of "
            f"{redact(settings.require('destination'))}, so publishing it would erase them. "
            "To keep them, set partition_by and replace='partitions'. To remove them, set "
            "replace='table'."
        )


def source_id(job: Job) -> str:
    """A hash of the source's name and query, which the marker carries."""
    named = SourceConfig(source=job.settings.source, query=job.settings.query)
    return Definition.of(named, SamplingConfig()).digest


def _is_other_jobs(job: Job, held: PublicationMarker, source: str | None) -> bool:
    """A job's source may change with the date, and a source's job may get a new name."""
    if held.source in (None, source):
        return False
    run = RunFolder(job.run.workdir, held.run)
    if run.job != job.run.job:
        return True
    # A job with no name is named after its destination, so only the workdir tells two apart.
    may_be_pruned = job.settings.replace == "partitions" and publications(run.workdir, run.job)
    return not (job.settings.job or run.marker() or may_be_pruned)


def _has_other_rows(job: Job, held: PublicationMarker, rows: int) -> bool:
    """Release 0.2.0 stored no checksum with a table, but its run knows the sample's size."""
    if held.source is not None:
        return False
    sample = RunFolder(job.run.workdir, held.run).manifest("sample")
    is_first_format = sample and sample.format_version == 1
    return bool(sample and is_first_format and sample.facts["rows"] < rows)


def is_superseded(job: Job, own: PublicationMarker, held: PublicationMarker) -> bool:
    """Whether the sample `own` will not be published, since the destination's newest is `held`."""
    return job.settings.replace != "partitions" and is_newer(job, held, own)


def is_newer(job: Job, held: PublicationMarker, own: PublicationMarker) -> bool:
    """Whether the sample `own` must leave the rows that have the marker `held` in place."""
    return held.moment > own.moment and not (job.settings.overwrite and is_postdated(held, own))


def is_postdated(held: PublicationMarker, own: PublicationMarker) -> bool:
    """Whether only the held sample is dated further ahead than clocks and time zones explain."""
    return own.moment <= datetime.now(UTC) + timedelta(days=1) < held.moment


def check_executors_see_workdir(job: Job) -> None:
    """Otherwise this would show only after the first read of the whole source."""
    if job.settings.engine == "spark" and job.run.location.is_local:
        list(job.engine.map(str, [[job.run.location]], "Finding the workdir"))


def check_fits_one_file(job: Job, rows: float, columns: int) -> None:
    """Raise if Spark's driver could not write a sample of this size."""
    remedy = "Publish to a Delta or Iceberg table, or take fewer rows."
    check_driver_can_take(job.settings, rows, columns, "Writing the sample as one file", remedy)
