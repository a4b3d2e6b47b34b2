"""Draw the rows of any table, be they the source's rows or its entities."""

from __future__ import annotations

from typing import Any

from pcaqs_airflow.io.scratch import ScratchTable
from pcaqs_airflow.io.table import Table
from pcaqs_airflow.sampling.balanced import Survivors, finish_thinning, thin_table
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.division import divide
from pcaqs_airflow.sampling.full_read import Observers
from pcaqs_airflow.sampling.quotas import Quotas
from pcaqs_airflow.sampling.stratified import Strata, count_strata, draw_from_strata
from pcaqs_airflow.sampling.working_columns import SPLIT
from pcaqs_airflow.storage.artifacts import ArtifactStore


def start_units(
    table: Table, context: DrawContext, quotas: Quotas, observers: Observers
) -> tuple[Survivors | Strata, dict[str, Any]]:
    """The full read. Also return what the observers saw."""
    start = thin_table if context.config.selection == "balanced" else count_strata
    return start(table, context, quotas, observers)


def finish_units(
    table: Table, started: Survivors | Strata, stored: ArtifactStore, context: DrawContext
) -> ScratchTable:
    """The drawn rows, with their working columns. `stored` holds the files of `started`."""
    if isinstance(started, Survivors):
        survivors = ScratchTable(stored, started.files, context.profile.chunk_rows)
        sample = finish_thinning(started, survivors, context)
    else:
        sample = draw_from_strata(table, started, stored, context)
    undivided = context.config.splits and sample.files and SPLIT not in sample.schema.names
    return divide(sample, context) if undivided else sample


def draw_units(
    table: Table, context: DrawContext, quotas: Quotas, observers: Observers | None = None
) -> tuple[ScratchTable, dict[str, Any]]:
    """Both steps at once."""
    started, observed = start_units(table, context, quotas, observers or {})
    return finish_units(table, started, context.store, context), observed
