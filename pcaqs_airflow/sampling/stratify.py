"""The second read: every row's stratum, and the counts from which quotas are set."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.allocation import Counts, Tallies, add_up
from pcaqs_airflow.core.design import Pilot
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.strata import Cells, Grid, classes_of, distinct_cells
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.io.scratch import Piece
from pcaqs_airflow.io.table import Chunk, Table
from pcaqs_airflow.sampling.entities import Aggregator, PilotPart, entity_pilot, pilot_part
from pcaqs_airflow.sampling.keys import KeyIndex, index_keys, spill_keys
from pcaqs_airflow.sampling.profile import TableProfile
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore
from pcaqs_airflow.storage.spill import SpillFile

MOST_STRATA = 5_000_000


@dataclass(frozen=True)
class ChunkStrata:
    """Row i of a chunk is in stratum `cells[index[i]]`."""

    cells: Cells
    index: NDArray[np.unsignedinteger]


@dataclass(frozen=True)
class Strata:
    """The occupied strata of the whole table.

    Attributes:
        files: Each chunk's `ChunkStrata`.
        tallies: Each chunk's rows in each group that gets a quota. The groups are the strata
            for random selection, and the classes for balanced selection.
        entities: With `group_by`, the table of entities.
    """

    cells: Cells
    counts: Counts
    files: list[ArtifactRef]
    tallies: Tallies
    keys: KeyIndex | None = None
    entities: list[Piece] | None = None


@dataclass(frozen=True)
class Stratified:
    """`observed` is the sum of what `observe` returned, and `pilot` suits the design."""

    strata: Strata
    observed: Any
    pilot: Pilot


@dataclass(frozen=True)
class _ChunkResult:
    file: ArtifactRef
    cells: Cells
    counts: Counts
    observed: Any
    spill: SpillFile | None
    pilot: PilotPart | None


def stratify_table(
    table: Table,
    profile: TableProfile,
    grid: Grid,
    settings: Settings,
    engine: Engine,
    store: ArtifactStore,
    observe: Callable[[Features], Any] = len,
) -> Stratified:
    """`observe` sees each chunk's features, so that the gate needs no read of its own."""
    aggregator = Aggregator.fit(profile, settings) if settings.group_by else None
    encoding, components, classes = profile.encoding, profile.components, profile.classes
    rows, chunks = profile.rows, len(table.chunk_sizes)

    def assign(chunk: Chunk) -> _ChunkResult:
        features = encoding.encode(chunk.data)
        scores = components.scores(encoding.guides_of(features).numbers, len(grid.cuts))
        class_of_row = classes.index(chunk.data) if classes else None
        cells, index = distinct_cells(grid.bins(scores), class_of_row)
        assigned = ChunkStrata(cells, index.astype(np.min_scalar_type(len(cells) - 1)))
        file = store.put(f"strata/{chunk.index:06}.npz", assigned)
        spill, pilot = None, None
        if settings.keyed:
            spill = spill_keys(chunk, index, rows, settings, store)
        elif aggregator:
            spill = aggregator.spill(chunk, features, store)
            pilot = pilot_part(aggregator.profile, settings, chunks, chunk, features)
        return _ChunkResult(file, cells, np.bincount(index), observe(features), spill, pilot)

    census = _Census(by_stratum=settings.selection == "random")
    files, spills, pilots, observed = [], [], [], None
    for result in engine.map(assign, table.shards(encoding.names), "Stratifying"):
        census.add(result.cells, result.counts)
        files.append(result.file)
        spills += [result.spill] if result.spill else []
        pilots += [result.pilot] if result.pilot else []
        observed = result.observed if observed is None else observed + result.observed

    cells, counts, tallies = census.finish()
    keys = index_keys(table, spills, tallies, settings, engine, store) if settings.keyed else None
    entities = aggregator.table(spills, engine, store) if aggregator else None
    strata = Strata(cells, counts, files, tallies, keys, entities)
    return Stratified(strata, observed, entity_pilot(pilots) if pilots else profile.pilot)


class _Census:
    """Adds up the chunks' counts, merging often enough to hold little more than the result."""

    def __init__(self, by_stratum: bool) -> None:
        self.by_stratum = by_stratum
        self.unmerged: list[tuple[Cells, Counts]] = []
        self.chunks: list[tuple[NDArray, Counts]] = []

    def add(self, cells: Cells, counts: Counts) -> None:
        self.chunks.append(
            (cells, counts) if self.by_stratum else add_up(classes_of(cells), counts)
        )
        self.unmerged.append((cells, counts))
        if sum(len(cells) for cells, _ in self.unmerged) > 2 * len(self.unmerged[0][0]) + 2**16:
            self._merge()

    def finish(self) -> tuple[Cells, Counts, Tallies]:
        cells, counts = self._merge()
        if self.by_stratum:
            self.chunks = [(np.searchsorted(cells, some), rows) for some, rows in self.chunks]
        return cells, counts, Tallies.of(self.chunks)

    def _merge(self) -> tuple[Cells, Counts]:
        cells, counts = add_up(*map(np.concatenate, zip(*self.unmerged, strict=True)))
        if len(cells) > MOST_STRATA:
            raise SettingsError(
                f"These components and bins fill over {MOST_STRATA:,} strata, which is the "
                "limit. Use fewer of either, or leave both to be chosen."
            )
        self.unmerged = [(cells, counts)]
        return cells, counts
