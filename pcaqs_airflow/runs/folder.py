"""`workdir/job/run/stage/`: a stage's files, then the manifest that marks it finished."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from pcaqs_airflow.config import STAGES
from pcaqs_airflow.config.uses import default_workdir
from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.storage import Location, codec
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

T = TypeVar("T")

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MARKER = "pcaqs-run.json"
EXTRACT = "extract"
_SOURCE_ROWS = (f"fit_pca/{EXTRACT}", "assign_strata/survivors", "sample/survivors")


def folder_name(*parts: object, label: str | None = None) -> str:
    """A readable name that is safe in any store, and differs whenever the parts differ."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", label or "-".join(map(str, parts))).strip("-_")
    return f"{readable[-60:].lstrip('-_') or 'run'}-{_digest(list(map(str, parts)))[:10]}"


@dataclass(frozen=True)
class Manifest:
    """What a finished stage did.

    Attributes:
        run: `job/run`, so that a manifest copied from another run is noticed.
        upstream: The fingerprint of the previous stage's manifest.
        options: The job's public options when the stage ran.
        facts: The stage's small results.
        definition: For a job that has no name, a hash of its source and sampling options.
    """

    run: str
    stage: str
    upstream: str | None
    options: dict[str, Any]
    facts: dict[str, Any]
    files: list[ArtifactRef]
    finished_at: str
    seconds: float
    product_version: str
    definition: str | None = None
    format_version: int = FORMAT_VERSION

    @property
    def fingerprint(self) -> str:
        """The same whenever a rerun gives the same result, so later stages stay valid."""
        return _digest([self.run, self.stage, self.upstream, self.facts, codec.to_tree(self.files)])

    def file(self, name: str) -> ArtifactRef:
        """The file that the stage wrote under this name."""
        return next(stored for stored in self.files if stored.name == name)


@dataclass(frozen=True)
class RunMarker:
    """When a stage of the run last began, and whether it then failed permanently."""

    run: str
    touched_at: str
    failed: bool
    reason: str = ""


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run."""

    workdir: Location
    name: str  # job/run

    @property
    def location(self) -> Location:
        """Where the folder is."""
        return self.workdir / self.name

    @property
    def job(self) -> str:
        """The name of the job's folder."""
        return self.name.partition("/")[0]

    def store(self, stage: str) -> ArtifactStore:
        """The store of one stage's files."""
        return ArtifactStore(self.location / stage)

    def mark_running(self) -> None:
        """Say that this folder is a run of this product, and that it is in use."""
        if self.workdir.path == default_workdir() and not os.environ.get("PCAQS_WORKDIR"):
            self.workdir.make_private()
        self._mark(failed=False)
        for stage in STAGES[: STAGES.index("validate")]:  # These hold rows. Reports stay readable.
            self.store(stage).folder.make_private()

    def mark_failed(self, reason: str = "") -> None:
        """Say that no retry will follow, and remove the rows that only a retry could use."""
        if self.marker():
            self._mark(failed=True, reason=redact(reason)[:1000])
            self.remove_source_rows()

    def source_rows(self) -> list[Location]:
        """The folders that hold more of the source than the sample does."""
        return [self.location / folder for folder in _SOURCE_ROWS]

    def remove_source_rows(self) -> None:
        """Delete the run's copies of the source."""
        for folder in self.source_rows():
            folder.remove()

    def marker(self) -> RunMarker | None:
        """None if this folder is no run."""
        try:
            marker = RunMarker(**json.loads((self.location / MARKER).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return None
        return marker if marker.run == self.name else None

    def _mark(self, failed: bool, reason: str = "") -> None:
        marker = RunMarker(self.name, datetime.now(UTC).isoformat(), failed, reason)
        (self.location / MARKER).write_bytes(json.dumps(codec.to_tree(marker)).encode())

    def load(self, manifest: Manifest, name: str, kind: type[T]) -> T:
        """A dataclass that a finished stage stored."""
        return self.store(manifest.stage).get(manifest.file(name), kind)

    def write_manifest(self, manifest: Manifest) -> None:
        """Mark a stage as finished."""
        body = codec.to_tree(manifest)
        version = body.pop("format_version")
        document = {"format_version": version, **body, "sha256": _digest(body)}
        text = json.dumps(document, indent=1, allow_nan=False)
        self._manifest_file(manifest.stage).write_bytes(text.encode())

    def drop_manifest(self, stage: str) -> None:
        """Mark a stage as unfinished."""
        self._manifest_file(stage).remove()

    def manifest(self, stage: str) -> Manifest | None:
        """The stage's manifest, or None if the stage has not finished."""
        file = self._manifest_file(stage)
        remedy = f"Clear the {stage} task and those after it, or run the job again."
        try:
            body = json.loads(file.read_bytes())
            version = body.pop("format_version")
            if version > FORMAT_VERSION:
                raise ArtifactError(
                    f"{file} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade pcaqs-airflow."
                )
            if body.pop("sha256") != _digest(body):
                raise ValueError("checksum mismatch")
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ArtifactError(f"{file} is damaged. {remedy}") from None
        manifest = codec.from_tree(Manifest, {**body, "format_version": version})
        if (manifest.run, manifest.stage) != (self.name, stage):
            raise ArtifactError(f"{file} belongs to {manifest.run}/{manifest.stage}. {remedy}")
        return manifest

    def finished_stages(self) -> Iterator[Manifest]:
        """The manifests in order, up to a stage that is unfinished or whose input was made anew."""
        upstream = None
        for stage in STAGES:
            manifest = self.manifest(stage)
            if manifest is None or manifest.upstream != upstream:
                return
            yield manifest
            upstream = manifest.fingerprint

    def _manifest_file(self, stage: str) -> Location:
        return self.location / stage / MANIFEST


def _digest(tree: object) -> str:
    return hashlib.sha256(json.dumps(tree, sort_keys=True).encode()).hexdigest()
