"""Which job a run belongs to. Nothing here reads a meaning into a file's name."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from pcaqs_airflow.config import HIDDEN, SamplingConfig, SourceConfig
from pcaqs_airflow.io.sink import Sink
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.runs.folder import RunFolder, folder_name
from pcaqs_airflow.runs.history import Run, subfolders
from pcaqs_airflow.runs.publications import published_runs
from pcaqs_airflow.storage import Location

# These say how one run goes about its work, and not which sample the job makes.
_PER_RUN = ("full_refresh", "pushdown")
_DEFINING = [n for n in (*SourceConfig.options(), *SamplingConfig.options()) if n not in _PER_RUN]


@dataclass(frozen=True)
class Definition:
    """What a job samples, and how.

    Attributes:
        digest: A hash of every source and sampling option, the private ones included.
        public: Those options as a manifest shows them.
    """

    digest: str
    public: dict[str, Any]

    @classmethod
    def of(cls, source: SourceConfig, sampling: SamplingConfig) -> Definition:
        """Options left at their defaults are not hashed, so a new release keeps the digest."""
        public = _defining({**source.public(), **sampling.public()})
        values = {n: getattr(source, n) if v == HIDDEN else v for n, v in public.items()}
        values["source"] = _absolute(public.get("source", ""))
        text = json.dumps(values, sort_keys=True, default=str)
        return cls(hashlib.sha256(text.encode()).hexdigest()[:16], public)


def named_job(name: str) -> str:
    """The folder of the job that the `job` option names, in Airflow and outside it."""
    return folder_name("job", name, label=name)


def find_job(workdir: Location, sink: Sink, definition: Definition) -> str:
    """The folder of a job that has no name, outside Airflow. Nothing is written.

    Runs with one destination are one job. A run with a new destination continues the job whose
    last publication had the same source and the same source and sampling options.
    """
    place = redact(str(sink.place))
    by_destination = folder_name(place, label=place.partition("?")[0].rpartition("/")[2])
    existing = sink.existing_output()
    if existing and existing.marker:
        held = RunFolder(workdir, existing.marker.run)
        # The run itself may have been pruned, and a run of a named job stays with that job.
        last = next(published_runs(workdir, held.job, start=held.name), None)
        if last and _digest_of(last):
            return held.job
        return by_destination
    if next(published_runs(workdir, by_destination), None):
        return by_destination
    latest = (next(published_runs(workdir, job), None) for job in subfolders(workdir))
    same = [run for run in latest if run and _has_definition(run, definition, place)]
    return max(same, key=lambda run: run.as_of).job if same else by_destination


def _digest_of(run: Run) -> str | None:
    return run.manifests["fit_pca"].definition if run.manifests else None


def _has_definition(run: Run, definition: Definition, place: str) -> bool:
    first = run.manifests.get("fit_pca")
    if first is None or first.format_version > 1:
        return _digest_of(run) == definition.digest
    # Format 1 kept no hash, so private options cannot be compared. It kept a relative source as
    # it was typed, which is trusted only if both samples go to one folder.
    source = first.options.get("source", "")
    same_folder = PurePath(run.facts.get("destination", "")).parent == PurePath(place).parent
    return (
        HIDDEN not in definition.public.values()
        and _defining(first.options) == json.loads(json.dumps(definition.public))
        and (source == _absolute(source) or same_folder)
    )


def _defining(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _DEFINING if name in options}


def _absolute(source: str) -> str:
    """A relative path means another table in another folder, also in `duckdb://lake.db`."""
    scheme, separator, rest = source.rpartition("://")
    if separator and not (scheme == "duckdb" and Path(rest.partition("?")[0]).is_file()):
        return source
    return f"{scheme}{separator}{Path(rest).expanduser().absolute()}"
