"""What a pilot shows of a table: its columns' roles, and its principal components."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.config.sampling import MOST_COMPONENTS
from pcaqs_airflow.core.design import Pilot
from pcaqs_airflow.core.pca import Components, fit_components
from pcaqs_airflow.core.randomness import Hashes, stream, uniforms
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.encoding import Encoding, number_places
from pcaqs_airflow.io.table import Chunk, Table, row_count
from pcaqs_airflow.sampling.checks import check_schema
from pcaqs_airflow.sampling.classes import Classes
from pcaqs_airflow.sampling.keys import glance_at_keys
from pcaqs_airflow.sampling.pilot import (
    PilotReader,
    fitting_rows,
    pilot_hashes,
    pilot_size,
    spread_shards,
)
from pcaqs_airflow.sampling.roles import choose_encoding, list_lengths

_PILOT_ROWS_PER_ENTITY = 16


@dataclass(frozen=True)
class TableProfile:
    """What is known of a table before it is read in full.

    Attributes:
        rows, classes: Of the whole source. The table that is read may be a part of it.
        encoding: Covers every column; `components` covers `encoding.guides().numbers`.
        spread: The pilot is from a few chunks, so it may miss parts of a sorted table.
        pilot_rate: The share of all rows that makes a uniform pilot.
        pilot_entity_rate: With `group_by`, a share of the entities that is enough for a pilot.
        chunk_rows: How many of its rows fit in a chunk.
    """

    rows: int
    classes: Classes
    encoding: Encoding
    pilot: Pilot
    components: Components
    spread: bool
    pilot_rate: float
    pilot_entity_rate: float
    chunk_rows: int

    @property
    def pilot_size(self) -> int:
        """The rows that a pilot of this table should have."""
        return pilot_size(len(self.encoding.columns))

    def pilot_scores(self, count: int) -> NDArray[np.float64]:
        """The pilot's scores on the first `count` components."""
        return self.components.scores(self.encoding.guides_of(self.pilot.features).numbers, count)

    def pilot_reader(self, config: SamplingConfig) -> PilotReader:
        """The observer that gathers a pilot of the whole table."""
        most = self.pilot_rate * min(self.chunk_rows, self.rows)
        return PilotReader(config, self.pilot_rate, self.pilot_entity_rate, most)

    def refitted(
        self, schema: pa.Schema, parts: list[pa.Table], config: SamplingConfig
    ) -> TableProfile:
        """The profile fitted again, to the `fitting_rows` of every chunk."""
        encoding, pilot, components = _fit(schema, parts, self.rows, config)
        return replace(self, encoding=encoding, pilot=pilot, components=components, spread=False)


def profile_table(
    table: Table, config: SamplingConfig, engine: Engine, *, spread: bool = False
) -> TableProfile:
    """Fit to a pilot of the table. With `spread`, a large table is read only in a few places."""
    rows = row_count(table)
    if not rows:
        raise SourceError(
            "The source has no rows, so there is nothing to sample. Check that it was loaded."
        )
    check_schema(table.schema, config)
    shards = spread_shards(table) if spread else None
    chunk_rows = max(table.chunk_sizes)
    rows_read = len(shards) * chunk_rows if shards else rows
    # The full read gathers a better pilot, so a spread one can be small.
    read = partial(_pilot_part, config, rows_read * 2 if shards else rows)
    parts = _joined(engine.map(read, shards or table.shards(), "Fitting"))
    encoding, pilot, components = _fit(table.schema, parts, rows, config)
    size = pilot_size(len(encoding.columns))
    rate = min(size / rows, 1)
    entity_rate = max(_entity_rate(table, config, engine, size // _PILOT_ROWS_PER_ENTITY), rate)
    classes = count_classes(table, config, engine)
    return TableProfile(
        rows, classes, encoding, pilot, components, bool(shards), rate, entity_rate, chunk_rows
    )


def count_classes(table: Table, config: SamplingConfig, engine: Engine) -> Classes:
    """Count the classes of `stratify_by`, reading only its columns."""
    names = config.stratify_by
    if not names:
        return Classes.single(row_count(table))
    shards = table.shards(names)
    parts = engine.map(lambda chunk: Classes.count(chunk.data, names), shards, "Counting classes")
    return sum(parts, Classes.none(names))


def _pilot_part(config: SamplingConfig, rows: int, chunk: Chunk) -> pa.Table:
    if config.keyed:
        glance_at_keys(chunk, config.key)
    width = len(number_places(chunk.data.schema)) + sum(list_lengths(chunk.data).values())
    return fitting_rows(chunk, config, pilot_size(max(width, chunk.data.num_columns)) / rows)


def _joined(parts: Iterable[pa.Table]) -> list[pa.Table]:
    held: list[pa.Table] = []
    for part in parts:
        held.append(part)
        if len(held) > 256:  # Tiny tables cost more than the rows in them.
            held = [pa.concat_tables(held).combine_chunks()]
    return held


def _fit(
    schema: pa.Schema,
    parts: list[pa.Table],
    rows: int,
    config: SamplingConfig,
) -> tuple[Encoding, Pilot, Components]:
    sampled = pa.concat_tables(parts).combine_chunks()
    encoding = choose_encoding(schema, sampled, rows, config)
    features = encoding.encode(sampled)
    with single_threaded_blas():
        numbers, rng = encoding.guides_of(features).numbers, stream(config.seed, "components")
        return encoding, Pilot(features), fit_components(numbers, MOST_COMPONENTS, rng)


def _entity_rate(table: Table, config: SamplingConfig, engine: Engine, wanted: int) -> float:
    """The share of the entities that gives `wanted` of them."""
    names, seed = config.entity_columns, config.seed
    if not names:
        return 1.0

    def smallest(chunk: Chunk) -> Hashes:
        hashes = np.sort(pilot_hashes(chunk.data, names, seed))
        return hashes[np.r_[True, hashes[1:] != hashes[:-1]]][:wanted]

    first = np.empty(0, np.uint64)
    for hashes in engine.map(smallest, table.shards(names), "Counting entities"):
        first = np.union1d(first, hashes)[:wanted]
    return float(uniforms(first)[-1]) if len(first) == wanted else 1.0
