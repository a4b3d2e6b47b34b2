"""The third read: take each chunk's share of the sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from pcaqs_airflow.artifacts import Shelf
from pcaqs_airflow.core.allocation import Counts, Tallies, random_rows
from pcaqs_airflow.core.balance import Balancer, balanced_rows, fit_balancer
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.core.strata import classes_of
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.sampling.keys import last_hashes
from pcaqs_airflow.sampling.quotas import Quotas
from pcaqs_airflow.sampling.stratify import ChunkStrata, Strata
from pcaqs_airflow.sampling.survey import Survey
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.tables.columns import unused_name
from pcaqs_airflow.tables.hashing import hash_rows
from pcaqs_airflow.tables.scratch import Piece, ScratchTable, put_piece
from pcaqs_airflow.tables.table import Chunk, Table, row_count, take_rows

Result = TypeVar("Result")

Emit = Callable[[int, pa.Table], Result]
"""Called where the rows are, with a chunk's index and its sampled rows, which may be none."""

Choose = Callable[[Chunk, Counts], Counts]
"""From a chunk and its rows' strata to the positions of the rows to keep."""

# A chunk that gives few rows cannot balance them. It keeps more, and the survivors are pooled.
_ENOUGH_ROWS = 1024
_SURVIVORS_PER_ROW = 4


@dataclass(frozen=True)
class Selection(Generic[Result]):
    """Attributes: strata_shelf holds what `strata` refers to; scratch takes the survivors."""

    survey: Survey
    strata: Strata
    quotas: Quotas
    settings: Settings
    engine: Engine
    strata_shelf: Shelf
    scratch: Shelf

    def run(self, table: Table, emit: Emit[Result]) -> Iterator[Result]:
        """What `emit` returns for each part of the sample, in source order."""
        labels = _Labels(self.strata, self.strata_shelf)
        if self.settings.selection == "balanced":
            return self._balanced(table, labels, emit)
        return self._finish(
            table, labels, self._keyed() if self.strata.keys else self._random(), emit
        )

    def _finish(
        self, table: Table, labels: _Labels, choose: Choose, emit: Emit[Result]
    ) -> Iterator[Result]:
        probabilities, weight_column = self.quotas.probabilities, self.settings.weight_column

        def select(chunk: Chunk) -> Result:
            chunk, strata = labels.split(chunk)
            kept = choose(chunk, strata)
            data = take_rows(chunk.data, kept)
            if probabilities is not None:
                data = data.append_column(weight_column, pa.array(1 / probabilities[strata[kept]]))
            return emit(chunk.index, data)

        return self.engine.map(select, table.shards(), "Sampling")

    def _random(self) -> Choose:
        seed = self.settings.seed
        shares = self.strata.tallies.share_out(self.quotas.groups, stream(seed, "shares"))

        def choose(chunk: Chunk, strata: Counts) -> Counts:
            groups, quotas = shares[chunk.index]
            place = np.empty(groups[-1] + 1, np.int64)
            place[groups] = np.arange(len(groups))
            return random_rows(place[strata], quotas, stream(seed, "draw", chunk.index))

        return choose

    def _keyed(self) -> Choose:
        assert self.strata.keys
        key, seed, quotas = self.settings.key, self.settings.seed, self.quotas.groups
        last = last_hashes(
            self.strata.keys, self.strata.tallies, quotas, self.engine, self.strata_shelf
        )

        def choose(chunk: Chunk, strata: Counts) -> Counts:
            rows = np.flatnonzero(hash_rows(chunk.data, key, seed) <= last[strata])
            return rows[quotas[strata[rows]] > 0]

        return choose

    def _balanced(self, table: Table, labels: _Labels, emit: Emit[Result]) -> Iterator[Result]:
        survey, seed, quotas = self.survey, self.settings.seed, self.quotas.groups
        with single_threaded_blas():
            pilot = survey.encoding.guides_of(survey.pilot.features)
            balancer = fit_balancer(pilot, survey.rows, stream(seed, "balancer"))
        tallies, level, pool_rows = self.strata.tallies, 0, max(table.chunk_sizes)
        try:
            while factor := _survivor_factor(table, int(quotas.sum())):
                survivors = np.minimum(tallies.totals(len(quotas)), quotas * factor)
                shares = tallies.share_out(survivors, stream(seed, "shares", level))
                pieces = self._thin(table, labels, self._halving(balancer, shares, level), level)
                table = ScratchTable.pooling(self.scratch, pieces, pool_rows)
                labels = replace(labels, column=table.schema.names[-1])
                tallies, level = shares.pooled(table.ranges), level + 1
            shares = tallies.share_out(quotas, stream(seed, "shares", level))
            yield from self._finish(table, labels, self._halving(balancer, shares, level), emit)
        finally:
            if level:
                (self.scratch.folder / "survivors").remove()

    def _thin(self, table: Table, labels: _Labels, choose: Choose, level: int) -> list[Piece]:
        scratch = self.scratch

        def thin(chunk: Chunk) -> Piece:
            chunk, strata = labels.split(chunk)
            kept = choose(chunk, strata)
            name = unused_name(chunk.data.schema.names)
            data = take_rows(chunk.data, kept).append_column(name, pa.array(strata[kept]))
            return put_piece(scratch, f"survivors/{level}-{chunk.index:06}", data)

        return list(self.engine.map(thin, table.shards(), "Thinning"))

    def _halving(self, balancer: Balancer, shares: Tallies, level: int) -> Choose:
        guides, seed = self.survey.encoding.guides(), self.settings.seed
        classes = classes_of(self.strata.cells)

        def choose(chunk: Chunk, strata: Counts) -> Counts:
            rng = stream(seed, "halving", level, chunk.index)
            features = guides.encode(chunk.data)
            groups, quotas = shares[chunk.index]
            if len(groups) == 1:
                return balanced_rows(features, strata, int(quotas[0]), balancer, rng)
            return _balance_in_classes(features, strata, classes, groups, quotas, balancer, rng)

        return choose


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
    if chunks == 1 or share >= min(_ENOUGH_ROWS, chunk_rows / 16):
        return 0
    return max(_SURVIVORS_PER_ROW, int(chunk_rows / 64 / share))


@dataclass(frozen=True)
class _Labels:
    """Finds each row's stratum: in the stored strata, or in the column that survivors carry."""

    strata: Strata
    shelf: Shelf
    column: str | None = None

    def split(self, chunk: Chunk) -> tuple[Chunk, Counts]:
        if self.column:
            strata = chunk.data[self.column].to_numpy()
            return replace(chunk, data=chunk.data.drop_columns([self.column])), strata
        stored = self.shelf.get(self.strata.files[chunk.index], ChunkStrata)
        return chunk, np.searchsorted(self.strata.cells, stored.cells)[stored.index]
