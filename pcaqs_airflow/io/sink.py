"""What a destination is."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Protocol

import pyarrow as pa

from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

MARKER_KEY = "pcaqs.publication"


@dataclass(frozen=True)
class PublicationMarker:
    """Committed with the data, so that the destination itself says what it holds.

    Attributes:
        sample_id: New each time a sample is staged. A retry knows its own publication by it.
        run: The run's folder in the workdir, as `job/run`.
        as_of: An ISO time in UTC, which orders publications.
    """

    sample_id: str
    run: str
    as_of: str

    @property
    def moment(self) -> datetime:
        return datetime.fromisoformat(self.as_of)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes | None) -> PublicationMarker | None:
        try:
            fields = json.loads(text or "")
            return cls(fields["sample_id"], fields["run"], fields["as_of"])
        except (ValueError, KeyError, TypeError):
            return None


@dataclass(frozen=True)
class ExistingOutput:
    """Whatever is at a destination. It has no marker if this product did not write it."""

    marker: PublicationMarker | None


@dataclass(frozen=True)
class StagedSample:
    """The Parquet files that passed the gate. Each has the marker in its footer."""

    store: ArtifactStore
    parts: list[ArtifactRef]
    schema: pa.Schema
    rows: int
    marker: PublicationMarker


ShouldWrite = Callable[[ExistingOutput | None], bool]
"""Decides whether to replace the existing. It may raise."""


class Sink(Protocol):
    @property
    def place(self) -> object:
        """What is written, for `Source.covers`: a Location, or a table's identity."""

    @property
    def single_file(self) -> bool:
        """Whether the staged sample must be one file."""

    def check(self, schema: pa.Schema) -> None:
        """Raise DestinationError if the destination cannot hold these columns exactly."""

    def existing_output(self) -> ExistingOutput | None:
        """What a reader would find now."""

    def publish(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        """Atomically replace the existing with the checksummed sample, if `should_write`.

        No other writer may get in between the decision and the commit.
        """
