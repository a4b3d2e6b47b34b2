"""The entities of `group_by`, as a table of their own that can be sampled like any other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.design import Pilot
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.jit import kernel
from pcaqs_airflow.core.randomness import Hashes, stream, uniforms
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.hashing import hash_rows
from pcaqs_airflow.io.scratch import Piece, put_piece
from pcaqs_airflow.io.table import Chunk, Table, chunk_rows, even_sizes, regroup
from pcaqs_airflow.sampling.profile import TableProfile, pilot_hashes
from pcaqs_airflow.storage.artifacts import ArtifactStore
from pcaqs_airflow.storage.spill import SpillFile, bucket_count, read_bucket, write_spill

HASH, ROWS = "hash", "rows"

_MOST_NUMBERS = _MOST_INDICATORS = 32
_LARGEST_ENTITIES = 1024
_CLIP = 8.0
_SCALE = 127 / _CLIP  # Spilled means are bytes: 1/16 of a standard deviation is fine enough.


@dataclass(frozen=True)
class PilotPart:
    features: Features
    hashes: Hashes
    weights: NDArray[np.float64]


@dataclass(frozen=True)
class Aggregator:
    """Turns rows into each entity's size and its totals of a bounded number of features.

    Attributes:
        null_columns: The guiding number columns whose missing values are counted.
        cells: The (guiding category column, code) pairs that are counted.
    """

    profile: TableProfile
    settings: Settings
    null_columns: list[int]
    cells: list[tuple[int, int]]

    @classmethod
    def fit(cls, profile: TableProfile, settings: Settings) -> Aggregator:
        pilot = profile.encoding.guides_of(profile.pilot.features)
        missing = np.isnan(pilot.numbers).sum(axis=1)
        counts = {(-1, column): count for column, count in enumerate(missing)}
        for column, codes in enumerate(pilot.codes):
            counts |= {(column, code): count for code, count in enumerate(np.bincount(codes))}
        mixed = [cell for cell, count in counts.items() if 0 < count < len(pilot)]
        mixed.sort(key=lambda cell: abs(counts[cell] - len(pilot) / 2))
        chosen = mixed[:_MOST_INDICATORS]
        nulls = [column for kind, column in chosen if kind < 0]
        return cls(profile, settings, nulls, [cell for cell in chosen if cell[0] >= 0])

    def spill(self, chunk: Chunk, features: Features, store: ArtifactStore) -> SpillFile:
        """Spill the chunk's share of each entity."""
        hashes = hash_rows(chunk.data, self.settings.group_by, self.settings.seed)
        distinct, index, counts = _factorise(hashes)
        values = self._values(self.profile.encoding.guides_of(features))
        means = np.zeros((len(values), len(distinct)), np.float32)
        _add_clipped(values, index, (_SCALE / counts).astype(np.float32), means)
        records = np.empty(len(distinct), _record(len(values)))
        records[HASH], records[ROWS] = distinct, counts
        records["means"] = np.rint(means).astype(np.int8).T
        buckets = bucket_count(self.profile.rows, 2 * records.itemsize)
        return write_spill(store, f"entities/spill/{chunk.index:06}.bin", records, buckets)

    def table(self, files: list[SpillFile], engine: Engine, store: ArtifactStore) -> list[Piece]:
        """Merge the spilled shares into one row an entity."""
        nobody = self.profile.encoding.guides_of(self.profile.pilot.features.take(np.empty(0, int)))
        record = _record(len(self._values(nobody)))

        def merge(bucket: int) -> list[Piece]:
            records = np.concatenate(list(read_bucket(store, files, bucket, record)))
            if not len(records):
                return []
            distinct, index, _ = _factorise(records[HASH])
            totals = np.zeros((len(distinct), record["means"].shape[0]), np.float32)
            _add_shares(records["means"], records[ROWS], index, totals)
            columns = {f"total_{j}": column for j, column in enumerate(totals.T.copy())}
            data = pa.table({HASH: distinct, ROWS: np.bincount(index, records[ROWS]), **columns})
            parts = regroup([data], even_sizes(len(data), chunk_rows(data.schema)))
            return [put_piece(store, f"entities/{bucket}-{j}", p) for j, p in enumerate(parts)]

        buckets = [[bucket] for bucket in range(len(files[0].checksums))]
        pieces = [piece for some in engine.map(merge, buckets, "Grouping") for piece in some]
        (store.folder / "entities/spill").remove()
        return pieces

    def _values(self, guides: Features) -> NDArray[np.float32]:
        numbers = guides.numbers
        if len(numbers) > _MOST_NUMBERS:
            components = self.profile.components
            scores = components.scores(numbers, _MOST_NUMBERS)
            numbers = (scores / np.sqrt(components.variances[: len(scores), None])).astype("f4")
        flags = [np.isnan(guides.numbers[column]) for column in self.null_columns]
        flags += [guides.codes[column] == code for column, code in self.cells]
        return np.vstack([numbers, np.float32(_CLIP) * np.array(flags)]) if flags else numbers


def pilot_part(
    profile: TableProfile, settings: Settings, chunks: int, chunk: Chunk, features: Features
) -> PilotPart:
    """The chunk's share of a pilot of whole entities, which the gate's limits need."""
    hashes = pilot_hashes(chunk.data, settings.group_by, settings.seed)
    rows = np.flatnonzero(uniforms(hashes) <= profile.pilot_entity_rate)
    _, index, sizes = _factorise(hashes[rows])
    most = len(profile.pilot.features) / chunks  # So that one giant entity cannot flood it.
    chances = np.minimum(profile.pilot_rate / profile.pilot_entity_rate, most / sizes[index])
    kept = stream(settings.seed, "entity pilot", chunk.index).random(len(rows)) < chances
    rows = rows[kept]
    return PilotPart(features.take(rows), hashes[rows], 1 / np.minimum(chances[kept], 1))


def entity_pilot(parts: Sequence[PilotPart]) -> Pilot:
    _, entities = np.unique(np.concatenate([part.hashes for part in parts]), return_inverse=True)
    weights = np.concatenate([part.weights for part in parts])
    return Pilot(Features.concatenate([part.features for part in parts]), entities, weights)


def largest_sizes(entities: Table, engine: Engine) -> Counts:
    """The rows of each of the largest entities, which a pilot may miss."""

    def largest(sizes: NDArray) -> Counts:
        return np.sort(sizes)[-_LARGEST_ENTITIES:].astype(np.int64)

    parts = engine.map(
        lambda chunk: largest(chunk.data[ROWS].to_numpy()), entities.shards([ROWS]), "Sizing"
    )
    return reduce(lambda first, second: largest(np.r_[first, second]), parts)


def _record(width: int) -> np.dtype:
    return np.dtype([(HASH, np.uint64), (ROWS, np.uint32), ("means", np.int8, (width,))])


def _factorise(hashes: Hashes) -> tuple[Hashes, Counts, Counts]:
    return np.unique(hashes, return_inverse=True, return_counts=True)


@kernel
def _add_clipped(
    values: NDArray[np.float32],
    index: Counts,
    weights: NDArray[np.float32],
    out: NDArray[np.float32],
) -> None:
    for column in range(len(values)):
        for row in range(len(index)):
            value = values[column, row]
            if value == value:
                out[column, index[row]] += min(max(value, -_CLIP), _CLIP) * weights[index[row]]


@kernel
def _add_shares(
    means: NDArray[np.int8], rows: NDArray[np.uint32], index: Counts, totals: NDArray[np.float32]
) -> None:
    for record in range(len(index)):
        for column in range(means.shape[1]):
            totals[index[record], column] += means[record, column] * np.float32(rows[record])
