"""What a source is."""

from __future__ import annotations

from typing import Protocol

from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.storage import Location


class Source(Protocol):
    """A table that a job can read."""

    def covers(self, place: object) -> bool:
        """Whether writing to `place`, a sink's `place` or a folder, would touch this source."""

    def snapshot(
        self, folder: Location, engine: Engine, previous: Snapshot | None = None
    ) -> SnapshotTable:
        """Fix the job's rows and columns. Text files and databases are copied to `folder`.

        What `previous`, an earlier snapshot of the same job, knows is not read again.
        """
