"""The whole draw at once, for a table in memory. There is no gate, and nothing is kept."""

from __future__ import annotations

import logging

import numpy as np
import pyarrow as pa
from fsspec.implementations.memory import MemoryFileSystem

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.table import MemoryTable
from pcaqs_airflow.sampling.checks import sample_schema
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.cutpoints import choose_grid
from pcaqs_airflow.sampling.draw import finish_draw, start_draw
from pcaqs_airflow.sampling.follow import Followed
from pcaqs_airflow.sampling.output import added_columns, notes_on_empty_classes
from pcaqs_airflow.sampling.profile import profile_table
from pcaqs_airflow.sampling.roles import check_roles, log_roles
from pcaqs_airflow.sampling.working_columns import POSITION
from pcaqs_airflow.storage import Location
from pcaqs_airflow.storage.artifacts import ArtifactStore

log = logging.getLogger(__name__)


def draw_in_memory(
    data: pa.Table, config: SamplingConfig, engine: Engine, followed: Followed | None = None
) -> tuple[Counts, dict[str, pa.ChunkedArray]]:
    """The positions of the sample's rows, and the columns that it adds to them."""
    table, weighted = MemoryTable(data), followed.weighted if followed else config.weighted
    sample_schema(data.schema, config, weighted)
    profile = profile_table(table, config, engine)
    check_roles(profile.encoding, config)
    log_roles(profile.encoding)
    memory = MemoryFileSystem(global_store=False, skip_instance_cache=True)
    store = ArtifactStore(Location(memory, "/scratch"))
    context = DrawContext(profile, choose_grid(profile, config), config, engine, store)
    candidates, _ = start_draw(table, context, {}, followed)
    drawn = finish_draw(table, candidates, store, context)
    rows = pa.concat_tables(chunk.data for shard in drawn.shards() for chunk in shard)
    for note in candidates.design.notes + notes_on_empty_classes(
        profile.classes, profile.classes.tally(rows)
    ):
        log.warning(note)
    return np.asarray(rows[POSITION]), added_columns(rows, config, weighted)
