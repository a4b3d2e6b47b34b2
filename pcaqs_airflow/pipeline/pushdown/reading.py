"""Read a database with pushdown if the job suits it, and otherwise in full."""

from __future__ import annotations

import logging

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import SettingsError, SourceError
from pcaqs_airflow.io.columns import check_columns
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.io.sql.source import DatabaseSource, SourceRows
from pcaqs_airflow.pipeline.artifacts import FIRST_PHASE
from pcaqs_airflow.pipeline.incremental import Base
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.pipeline.pushdown.fetch import TableChangedError, add_new_rows, fetch_candidates
from pcaqs_airflow.pipeline.pushdown.fetch_plan import (
    FetchPlan,
    SmallTableError,
    UnsuitableError,
    make_plan,
)
from pcaqs_airflow.pipeline.pushdown.first_phase import FirstPhase
from pcaqs_airflow.storage import Location

log = logging.getLogger(__name__)


def read_database(
    job: Job, source: DatabaseSource, folder: Location, base: Base | None, followed: pa.Table | None
) -> tuple[SnapshotTable, FirstPhase | None]:
    """The table that the run samples, and if it holds only candidates, their first phase."""
    settings, earlier = job.settings, _first_phase_of(base)
    if base and settings.pushdown is not None and settings.pushdown != bool(earlier):
        raise SettingsError(
            f"The published sample was drawn with pushdown={bool(earlier)}, so its rows cannot be "
            f"kept with pushdown={settings.pushdown}. Set it back, or run once with full_refresh."
        )
    if base and not (earlier and earlier.hash_rate):
        table = base.snapshot(source, folder, job)
        return add_new_rows(table, earlier, settings, job.engine) if earlier else (table, None)

    steps = []

    def read(rows: SourceRows) -> tuple[SnapshotTable, FirstPhase | None]:
        steps.append("planning")
        if plan := choose_plan(rows, settings, followed, earlier)[0]:
            sizes = f"{plan.expected_rows:,}", f"{plan.rows:,}"
            log.info("The database draws about %s of its %s rows", *sizes)
            return fetch_candidates(plan, settings, folder, job.engine, earlier)
        steps.append("copying")
        return source.copy(rows, folder, job.engine), None

    try:
        return source.read(read)
    except (SourceError, TableChangedError) as error:
        # Perhaps the database lacks a function, or a snapshot, that only pushdown needs.
        if settings.pushdown or earlier or steps[-1:] != ["planning"]:
            raise
        log.warning("Pushdown failed, so the whole table is read in one query. %s", error)
    return source.snapshot(folder, job.engine), None


def _first_phase_of(base: Base | None) -> FirstPhase | None:
    if base and any(file.name == FIRST_PHASE for file in base.fit.files):
        return base.folder.load(base.fit, FIRST_PHASE, FirstPhase)
    return None


def choose_plan(
    rows: SourceRows, settings: Settings, followed: pa.Table | None, earlier: FirstPhase | None
) -> tuple[FetchPlan | None, str | None]:
    """The plan, or else the reason why there is none."""
    for option, names in settings.needed_columns().items():  # Before any row is read.
        check_columns(option, names, rows.schema.names)
    if settings.pushdown is False:
        return None, "pushdown is False"
    try:
        return make_plan(rows, settings, followed, earlier.hash_rate if earlier else None), None
    except UnsuitableError as reason:
        if (settings.pushdown or earlier) and not isinstance(reason, SmallTableError):
            raise SettingsError(
                f"pushdown cannot be used, because {reason}. Change that, or set pushdown=False, "
                "which copies the whole table to the workdir."
            ) from None
        log.info("The whole table is read, because %s", reason)
        return None, str(reason)
