"""The third read: take each chunk's share of the sample."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.allocation import Counts, Tallies, random_rows
from pcaqs_airflow.core.balance import Balancer, balanced_rows, fit_balancer
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.core.strata import Cells, classes_of
from pcaqs_airflow.engines import Engine, paired, single_threaded_blas
from pcaqs_airflow.io.columns import unused_name
from pcaqs_airflow.io.hashing import hash_rows
from pcaqs_airflow.io.scratch import Piece, ScratchTable, put_piece
from pcaqs_airflow.io.table import Chunk, Table, row_count, take_rows
from pcaqs_airflow.sampling.keys import last_hashes
from pcaqs_airflow.sampling.profile import TableProfile
from pcaqs_airflow.sampling.quotas import Quotas
from pcaqs_airflow.sampling.stratify import ChunkStrata, Strata
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

Result = TypeVar("Result")

Emit = Callable[[int, pa.Table], Result]
"""Called where the rows are, with a chunk's index and its sampled rows, which may be none."""

Choose = Callable[[Chunk, Counts], Counts]
"""From a chunk and its rows' strata to the positions of the rows to keep."""

Label = Callable[[Chunk], tuple[Chunk, Counts]]
"""From a chunk as it was read to its source columns and its rows' strata."""

Task = tuple[Chunk, tuple[Label, Choose]]

# A chunk that gives few rows cannot balance them. It keeps more, and the survivors are pooled.
_ENOUGH_ROWS = 1024
_SURVIVORS_PER_ROW = 4
_FEW_CHUNKS = 8


@dataclass(frozen=True)
class Selection(Generic[Result]):
    """`strata_store` holds what `strata` refers to, and `scratch` takes the survivors."""

    profile: TableProfile
    strata: Strata
    quotas: Quotas
    settings: Settings
    engine: Engine
    strata_store: ArtifactStore
    scratch: ArtifactStore

    def run(self, table: Table, emit: Emit[Result]) -> Iterator[Result]:
        """What `emit` returns for each part of the sample, in source order."""
        store, cells = self.strata_store, self.strata.cells
        labels = (partial(_stored_strata, store, cells, file) for file in self.strata.files)
        if self.settings.selection == "balanced":
            return self._balanced(table, labels, emit)
        return self._finish(
            table, labels, self._keyed() if self.strata.keys else self._random(), emit
        )

    def _finish(
        self, table: Table, labels: Iterable[Label], choosers: Iterable[Choose], emit: Emit[Result]
    ) -> Iterator[Result]:
        probabilities, weight_column = self.quotas.probabilities, self.settings.weight_column

        def select(task: Task) -> Result:
            chunk, strata, kept = _decide(task)
            data = take_rows(chunk.data, kept)
            if probabilities is not None:
                data = data.append_column(weight_column, pa.array(1 / probabilities[strata[kept]]))
            return emit(chunk.index, data)

        tasks = paired(table.shards(), zip(labels, choosers, strict=False))
        return self.engine.map(select, tasks, "Sampling")

    def _random(self) -> Iterator[Choose]:
        seed = self.settings.seed
        shares = self.strata.tallies.share_out(self.quotas.groups, stream(seed, "shares"))

        def choose(groups: Counts, quotas: Counts, chunk: Chunk, strata: Counts) -> Counts:
            place = np.empty(groups[-1] + 1, np.int64)
            place[groups] = np.arange(len(groups))
            return random_rows(place[strata], quotas, stream(seed, "draw", chunk.index))

        return (partial(choose, *share) for share in shares)

    def _keyed(self) -> Iterator[Choose]:
        assert self.strata.keys
        key, seed, quotas = self.settings.key, self.settings.seed, self.quotas.groups
        last = last_hashes(
            self.strata.keys, self.strata.tallies, quotas, self.engine, self.strata_store
        )

        def choose(chunk: Chunk, strata: Counts) -> Counts:
            rows = np.flatnonzero(hash_rows(chunk.data, key, seed) <= last[strata])
            return rows[quotas[strata[rows]] > 0]

        return repeat(choose)

    def _balanced(
        self, table: Table, labels: Iterable[Label], emit: Emit[Result]
    ) -> Iterator[Result]:
        profile, seed, quotas = self.profile, self.settings.seed, self.quotas.groups
        with single_threaded_blas():
            pilot = profile.encoding.guides_of(profile.pilot.features)
            balancer = fit_balancer(pilot, profile.rows, stream(seed, "balancer"))
        tallies, level, pool_rows = self.strata.tallies, 0, max(table.chunk_sizes)
        try:
            while factor := _survivor_factor(table, int(quotas.sum())):
                survivors = np.minimum(tallies.totals(len(quotas)), quotas * factor)
                shares = tallies.share_out(survivors, stream(seed, "shares", level))
                pieces = self._thin(table, labels, self._halving(balancer, shares, level), level)
                table = ScratchTable.pooling(self.scratch, pieces, pool_rows)
                labels = repeat(_carried_strata)
                tallies, level = shares.pooled(table.ranges), level + 1
                balancer = balancer.for_survivors(row_count(table))
            shares = tallies.share_out(quotas, stream(seed, "shares", level))
            yield from self._finish(table, labels, self._halving(balancer, shares, level), emit)
        finally:
            if level:
                (self.scratch.folder / "survivors").remove()

    def _thin(
        self, table: Table, labels: Iterable[Label], choosers: Iterable[Choose], level: int
    ) -> list[Piece]:
        scratch = self.scratch

        def thin(task: Task) -> Piece:
            chunk, strata, kept = _decide(task)
            name = unused_name(chunk.data.schema.names)
            data = take_rows(chunk.data, kept).append_column(name, pa.array(strata[kept]))
            return put_piece(scratch, f"survivors/{level}-{chunk.index:06}", data)

        tasks = paired(table.shards(), zip(labels, choosers, strict=False))
        return list(self.engine.map(thin, tasks, "Thinning"))

    def _halving(self, balancer: Balancer, shares: Tallies, level: int) -> Iterator[Choose]:
        guides, seed = self.profile.encoding.guides(), self.settings.seed
        classes = classes_of(self.strata.cells)

        def choose(groups: Counts, quotas: Counts, chunk: Chunk, strata: Counts) -> Counts:
            rng = stream(seed, "halving", level, chunk.index)
            features = guides.encode(chunk.data)
            if len(groups) == 1:
                return balanced_rows(features, strata, int(quotas[0]), balancer, rng)
            return _balance_in_classes(features, strata, classes, groups, quotas, balancer, rng)

        return (partial(choose, *share) for share in shares)


def _balance_in_classes(
    features: Features,
    strata: Counts,
    classes: Counts,
    groups: Counts,
    quotas: Counts,
    balancer: Balancer,
    rng: np.random.Generator,
) -> Counts:
    of_row = np.searchsorted(groups, classes).astype(np.min_scalar_type(len(groups)))[strata]
    counts = np.bincount(of_row, minlength=len(groups))
    # One row cannot be balanced, and a whole class need not be: draw those all at once.
    balanced = (quotas > 1) & (quotas < counts)
    kept = [random_rows(of_row, np.where(balanced, 0, quotas), rng)]
    order, ends = np.argsort(of_row, kind="stable"), np.cumsum(counts)
    for group in np.flatnonzero(balanced):
        rows = order[ends[group] - counts[group] : ends[group]]
        size = int(quotas[group])
        kept.append(rows[balanced_rows(features.take(rows), strata[rows], size, balancer, rng)])
    return np.sort(np.concatenate(kept))


def _survivor_factor(table: Table, size: int) -> int:
    """How many survivors to keep for each sampled row, or 0 to take the sample at once."""
    chunks = len(table.chunk_sizes)
    chunk_rows, share = row_count(table) / chunks, size / chunks
    if chunks == 1:
        return 0
    if share < min(_ENOUGH_ROWS, chunk_rows / 16):
        return max(_SURVIVORS_PER_ROW, int(chunk_rows / 64 / share))
    # Each chunk rounds rare categories by itself. A last halving in one pool evens that out.
    return 2 if chunks <= _FEW_CHUNKS and 2 * size <= chunk_rows else 0


def _decide(task: Task) -> tuple[Chunk, Counts, Counts]:
    """The chunk, its rows' strata, and the positions of the rows to keep."""
    read, (label, choose) = task
    chunk, strata = label(read)
    return chunk, strata, choose(chunk, strata)


def _stored_strata(
    store: ArtifactStore, cells: Cells, file: ArtifactRef, chunk: Chunk
) -> tuple[Chunk, Counts]:
    stored = store.get(file, ChunkStrata)
    return chunk, np.searchsorted(cells, stored.cells)[stored.index]


def _carried_strata(survivors: Chunk) -> tuple[Chunk, Counts]:
    """Survivors carry their strata in their last column."""
    data, last = survivors.data, survivors.data.num_columns - 1
    return replace(survivors, data=data.remove_column(last)), data.column(last).to_numpy()
