"""A job's record of publications: one small file for each, in `job/publications/`.

A file's name holds the sample's time and its run, so one listing gives the history in order, and
runs that publish at the same time never write the same file. A rollback removes the files of the
runs that it undoes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pcaqs_airflow.runs.folder import RunFolder
from pcaqs_airflow.runs.history import Run, list_runs, subfolders
from pcaqs_airflow.storage import Location

PUBLICATIONS = "publications"
_FORMAT_1_NOTE = "published.json"
_TIME = "%Y%m%dT%H%M%S%fZ"
_FILE_NAME = re.compile(r"(\d{8}T\d{12}Z)_(\d{8}T\d{12}Z)_(.+)\.json")


@dataclass(frozen=True, order=True)
class Publication:
    """One entry of the record. Of two samples with one `as_of`, the later publication is newer."""

    as_of: datetime
    recorded_at: datetime
    run: str

    def file(self, workdir: Location) -> Location:
        """Where the entry is stored."""
        job, _, run = self.run.partition("/")
        times = (f"{time.astimezone(UTC):{_TIME}}" for time in (self.as_of, self.recorded_at))
        return workdir / job / PUBLICATIONS / f"{'_'.join(times)}_{run}.json"

    def destination(self, workdir: Location) -> str | None:
        """Where the sample was published."""
        if note := _read_note(self.file(workdir)):
            return note["destination"]
        run = Run.read(RunFolder(workdir, self.run))
        return run.facts.get("destination") if run else None


def published_runs(workdir: Location, job: str, start: str | None = None) -> Iterator[Run]:
    """A job's published runs, newest first, without those that were rolled back.

    It costs one listing, and a run is read only when it is asked for.

    Args:
        workdir: The folder that holds the jobs.
        job: The name of the job's folder.
        start: The run that the destination itself names. The record can lag behind a commit, so
            this run comes first, and only older ones follow.
    """
    first = Run.read(RunFolder(workdir, start)) if start else None
    if first:
        yield first
    entries = publications(workdir, job)
    names = [entry.run for entry in entries]
    if start in names:
        entries = entries[names.index(start) + 1 :]
    elif first:
        entries = [entry for entry in entries if entry.as_of <= first.as_of]
    for entry in entries:
        if run := Run.read(RunFolder(workdir, entry.run)):
            yield run


def publications(workdir: Location, job: str) -> list[Publication]:
    """The job's record, newest first, with one entry for each run."""
    entries = sorted([*_stored(workdir, job), *_of_format_1(workdir, job)])
    return sorted({entry.run: entry for entry in entries}.values(), reverse=True)


def run_last_published_to(workdir: Location, destination: str) -> str | None:
    """By the jobs' records, for when the destination is gone."""
    entries = [entry for job in subfolders(workdir) for entry in publications(workdir, job)]
    newest_first = sorted(entries, reverse=True)
    return next((e.run for e in newest_first if e.destination(workdir) == destination), None)


def record_publication(run: RunFolder, destination: str) -> None:
    """Add a run whose sample was just committed. It is safe to repeat."""
    sample, now = run.manifest("sample"), datetime.now(UTC)
    assert sample
    own = Publication(datetime.fromisoformat(sample.facts["as_of"]), now, run.name)
    _migrate(run.workdir, run.job)
    _write(own, run.workdir, destination)
    for entry in _stored(run.workdir, run.job):
        # A sample that was dated far ahead by mistake would otherwise stay the newest for ever.
        is_postdated = entry.as_of > now + timedelta(days=1) >= own.as_of
        if entry != own and (entry.run == run.name or is_postdated):
            entry.file(run.workdir).remove()


def record_rollback(restored: Run, destination: str) -> None:
    """Make `restored` the newest publication to the destination."""
    workdir = restored.folder.workdir
    _migrate(workdir, restored.job)
    entries = publications(workdir, restored.job)
    names = [entry.run for entry in entries]
    if restored.folder.name in names:
        newer = entries[: names.index(restored.folder.name)]
    else:
        newer = [entry for entry in entries if entry.as_of > restored.as_of]
    for entry in newer:
        if entry.destination(workdir) == destination:
            forget(RunFolder(workdir, entry.run))
    record_publication(restored.folder, destination)


def forget(run: RunFolder) -> None:
    """Take a run out of the record."""
    _migrate(run.workdir, run.job)
    for entry in _stored(run.workdir, run.job):
        if entry.run == run.name:
            entry.file(run.workdir).remove()


def _stored(workdir: Location, job: str) -> Iterator[Publication]:
    for path in (workdir / job / PUBLICATIONS).files():
        if match := _FILE_NAME.fullmatch(workdir.at(path).name):
            as_of, at = (datetime.strptime(t, _TIME).replace(tzinfo=UTC) for t in match.group(1, 2))
            yield Publication(as_of, at, f"{job}/{match[3]}")


def _write(entry: Publication, workdir: Location, destination: str | None) -> None:
    note = {"run": entry.run, "destination": destination}
    entry.file(workdir).write_bytes(json.dumps(note).encode())


def _read_note(file: Location) -> dict[str, str]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        note = json.loads(file.read_bytes())
        return {"run": note["run"], "destination": note["destination"]}
    return {}


def _of_format_1(workdir: Location, job: str) -> Iterator[Publication]:
    """Format 1 noted only the last publication, and each run named the one that it replaced."""
    if not (wanted := _read_note(workdir / job / _FORMAT_1_NOTE).get("run")):
        return
    runs = list_runs(workdir, job)
    names = {run.folder.name for run in runs}
    for run in runs:
        if run.folder.name == wanted or (wanted not in names and run.status == "published"):
            yield Publication(run.as_of, run.touched_at, run.folder.name)
            wanted = run.facts.get("replaced")


def _migrate(workdir: Location, job: str) -> None:
    old_note = workdir / job / _FORMAT_1_NOTE
    if note := _read_note(old_note):
        for entry in _of_format_1(workdir, job):
            is_last = entry.run == note["run"]
            _write(entry, workdir, note["destination"] if is_last else entry.destination(workdir))
        old_note.remove()
