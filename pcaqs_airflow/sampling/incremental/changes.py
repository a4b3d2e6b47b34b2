"""What an incremental run must read, and what it takes over from the published run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.randomness import Hashes, stream
from pcaqs_airflow.io.scratch import ScratchFile, ScratchTable
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.incremental.identity import (
    piece_hashes,
)
from pcaqs_airflow.sampling.incremental.rates import ClassRates
from pcaqs_airflow.sampling.incremental.state import (
    EntityState,
    PieceBatch,
    State,
    cut_into_batches,
)
from pcaqs_airflow.sampling.incremental.units import (
    Members,
    carry_over,
)
from pcaqs_airflow.sampling.working_columns import IDENTITY
from pcaqs_airflow.storage.artifacts import ArtifactStore
from pcaqs_airflow.storage.spill import SpillFile, adopt_spills


@dataclass(frozen=True)
class Published:
    """The state of the published run, where its files are, and the batches that need no reading."""

    state: State
    store: ArtifactStore
    intact: list[PieceBatch]


def needs_every_row(config: SamplingConfig) -> bool:
    """An entity's class, and the number of entities, depend on rows in any piece."""
    return bool(config.group_by and (config.stratify_by or config.rows))


def pieces_to_read(table: SnapshotTable, intact: Sequence[PieceBatch]) -> SnapshotTable:
    """The table without the pieces of the `intact` batches."""
    unread = {piece for batch in intact for piece in batch.pieces}
    return table.subset(piece.id for piece in table.pieces if piece.id not in unread)


@dataclass(frozen=True)
class Drawn:
    """What the draw of rows or of entities gives. The pilot's arrays cover the rows just read."""

    sampled: list[ScratchFile]
    rates: ClassRates
    observed: dict[str, Any]
    pilot_classes: Hashes | None = None
    pilot_relative: np.ndarray | None = None
    identities: list[list[SpillFile]] | None = None
    entities: EntityState | None = None
    lacking: int = 0


class Changes:
    """How the source's pieces differ from those of the published run.

    Attributes:
        earlier, rates: The published run's state and rates, if there is such a run.
        intact, unread: The batches that need no reading, and the hashes of their pieces.
        read: The other pieces, as a table.
        new_batches, ends: Those pieces in batches, and the position at which each batch ends.
    """

    def __init__(
        self,
        table: SnapshotTable,
        published: Published | None,
        generation: int,
        context: DrawContext,
    ) -> None:
        self.table, self.published, self.generation, self.context = (
            table,
            published,
            generation,
            context,
        )
        self.config, self.earlier = context.config, published.state if published else None
        self.rates = published.state.rates if published else None
        self.intact = published.intact if published else []
        self.unread = piece_hashes([piece for batch in self.intact for piece in batch.pieces])
        self.read = pieces_to_read(table, self.intact)
        self.new_batches = cut_into_batches(self.read.pieces)
        self.ends = np.cumsum([sum(piece.rows for piece in some) for some in self.new_batches])
        self.rng = stream(self.config.seed, "class rates", generation)

    def identities(self, table: ScratchTable) -> Hashes:
        """The identity of each row of a stored table."""
        parts = self.context.engine.map(
            lambda chunk: chunk.data[IDENTITY].to_numpy().copy(),
            table.shards([IDENTITY]),
            "Listing",
        )
        return np.concatenate([np.empty(0, np.uint64), *parts])

    def changed_rows(self, earlier: State) -> int:
        """The rows of the pieces that came or went. Rewritten rows with a key do not count."""
        known = {piece for batch in earlier.batches for piece in batch.pieces}
        stayed = sum(piece.rows for piece in self.table.pieces if piece.id in known)
        before, now = (
            sum(batch.summary.rows for batch in earlier.batches),
            self.context.profile.rows,
        )
        recognised = self.config.key or self.config.group_by
        return (
            max(abs(now - before), int(stayed < now))
            if recognised and stayed < before
            else before + now - 2 * stayed
        )

    def carry_over(
        self, files: list[ScratchFile], unread: Hashes, name: str
    ) -> tuple[list[ScratchFile], Members]:
        """Copy the rows of the published `files` that lie in `unread` pieces, and list them all."""
        table = self.context.table(files)
        return carry_over(
            replace(table, store=self.published.store) if self.published else table,
            unread,
            self.context,
            name,
        )

    def adopt(self, files: list[SpillFile]) -> list[SpillFile]:
        """Bring these files of the published run into this run's folder."""
        if self.published:
            adopt_spills(self.published.store, self.context.store, files)
        return files

    def remove(self, files: list[SpillFile]) -> None:
        """Remove adopted files that the next run will not need."""
        for file in files:
            (self.context.store.folder / file.name).remove()
