"""What an incremental run leaves for the next. It all lies in the run's own folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.fidelity.bins import Bins
from pcaqs_airflow.core.fidelity.summary import Summary
from pcaqs_airflow.core.randomness import Hashes
from pcaqs_airflow.io.scratch import ScratchFile
from pcaqs_airflow.io.snapshot import Piece
from pcaqs_airflow.sampling.classes import Classes
from pcaqs_airflow.sampling.incremental.rates import ClassRates
from pcaqs_airflow.sampling.pilot import PilotRows
from pcaqs_airflow.storage.spill import SpillFile

_MOST_BATCHES = 32
_MOST_NEW_BATCHES = 16


@dataclass(frozen=True)
class PieceBatch:
    """Pieces of the source that share one summary. If one is removed, the rest are read again.

    Attributes:
        identities: With a key, the hashes of its rows' keys.
    """

    pieces: list[str]
    classes: Classes
    summary: Summary
    identities: list[SpillFile]

    def __add__(self, other: PieceBatch) -> PieceBatch:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return PieceBatch(*(first + second for first, second in pairs))


@dataclass(frozen=True)
class EntityState:
    """With `group_by`: the sampled entities, and the hashes and sizes of all entities."""

    sampled: list[ScratchFile]
    identities: list[SpillFile]
    count: int
    largest: Counts


@dataclass(frozen=True)
class StoredPilot:
    """A pilot of the whole source, with each row's piece and its probability over its class's."""

    rows: PilotRows
    pieces: Hashes
    relative: NDArray[np.float64]


@dataclass(frozen=True)
class State:
    """Attributes:
    generation: The refreshes since the sample was last drawn whole.
    changed_rows: The rows that were added to the source, or removed from it, in that time.
    sampled: The sample, with its working columns.
    bins: Those of every batch's summary.
    """

    generation: int
    changed_rows: int
    rates: ClassRates
    sampled: list[ScratchFile]
    bins: Bins
    batches: list[PieceBatch]
    pilot: StoredPilot
    entities: EntityState | None

    def intact_batches(self, present: Sequence[Piece]) -> list[PieceBatch]:
        """The batches that still have all their pieces."""
        ids = {piece.id for piece in present}
        return [batch for batch in self.batches if ids.issuperset(batch.pieces)]


def cut_into_batches(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Consecutive pieces, in a bounded number of batches of about equal size."""
    if len(pieces) <= _MOST_NEW_BATCHES:
        return [[piece] for piece in pieces]
    total, before = sum(piece.rows for piece in pieces), 0
    batches: dict[int, list[Piece]] = {}
    for piece in pieces:
        batches.setdefault(before * _MOST_NEW_BATCHES // total, []).append(piece)
        before += piece.rows
    return list(batches.values())


def bounded(batches: list[PieceBatch]) -> list[PieceBatch]:
    """Merge neighbours, so that the state does not grow with the number of runs.

    The first batches are merged last, since a retention window removes their pieces first.
    """
    batches = list(batches)
    while len(batches) > _MOST_BATCHES:
        rows = np.array([batch.summary.rows for batch in batches])
        first = int(np.argmin((rows[:-1] + rows[1:]) / np.arange(1, len(rows)) ** 2))
        batches[first : first + 2] = [batches[first] + batches[first + 1]]
    return batches
