"""What a source is."""

from __future__ import annotations

from typing import Protocol

from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.storage import Location


class Source(Protocol):
    def covers(self, place: object) -> bool:
        """Whether writing to `place`, a sink's `place` or a folder, would touch this source."""

    def snapshot(self, extract: Location, engine: Engine) -> SnapshotTable:
        """Fix the job's rows and columns. Any source but plain Parquet is copied to `extract`."""
