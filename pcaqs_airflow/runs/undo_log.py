"""What each write to single partitions replaced, in order, so that a rollback can undo it.

A run can be written several times: by its publication, and by each `rollback --run`. Every write
has a file of its own, beside the job's record of publications.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from pcaqs_airflow.io.sink import PublicationMarker, Replacement
from pcaqs_airflow.runs.history import subfolders
from pcaqs_airflow.runs.publications import PUBLICATIONS
from pcaqs_airflow.storage import Location

_FILE_NAME = re.compile(r"undo_\d{8}T\d{12}Z_\w+\.json")


@dataclass(frozen=True)
class PartitionWrite:
    """One write of a run's sample.

    Attributes:
        before: For each partition that was written, the run whose rows it had, or None if it had
            none. It is None as a whole if those rows cannot be brought back.
    """

    at: str
    run: str
    sample_id: str
    destination: str
    before: dict[str, str | None] | None

    @property
    def job(self) -> str:
        """The name of the job's folder."""
        return self.run.partition("/")[0]

    def file(self, workdir: Location) -> Location:
        """Where the entry is stored."""
        return workdir / self.job / PUBLICATIONS / f"undo_{self.at}_{self.sample_id}.json"

    def partitions_by_earlier_run(self) -> dict[str | None, list[str]]:
        """The partitions that the write created are under None."""
        grouped: dict[str | None, list[str]] = {}
        for key, run in sorted((self.before or {}).items()):
            grouped.setdefault(run, []).append(key)
        return grouped


def log_write(
    workdir: Location, own: PublicationMarker, destination: str, done: Replacement | None
) -> None:
    """Add a write that was just committed. `done` is None if it cannot be undone."""
    before = None
    if done:
        before = {key: held.run if (held := done.before.get(key)) else None for key in done.written}
    now = f"{datetime.now(UTC):%Y%m%dT%H%M%S%fZ}"
    write = PartitionWrite(now, own.run, own.sample_id, destination, before)
    write.file(workdir).write_bytes(json.dumps(asdict(write)).encode())


def logged_writes(workdir: Location, job: str | None = None) -> Iterator[PartitionWrite]:
    """The writes of one job, or of all, newest first. Each is read only when it is asked for."""
    jobs = [job] if job else subfolders(workdir)
    files = [workdir.at(path) for name in jobs for path in (workdir / name / PUBLICATIONS).files()]
    for file in sorted(files, key=lambda file: file.name, reverse=True):
        if _FILE_NAME.fullmatch(file.name):
            yield PartitionWrite(**json.loads(file.read_bytes()))


def forget_writes(workdir: Location, runs: Collection[str]) -> None:
    """Drop the writes of these runs, and all older ones, since a rollback may not skip a write."""
    writes = list(logged_writes(workdir))
    newest = {w.destination: w.at for w in reversed(writes) if w.run in runs}
    for write in reversed(writes):
        if write.at <= newest.get(write.destination, ""):
            write.file(workdir).remove()
