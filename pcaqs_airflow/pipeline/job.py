"""One run of one job: its settings and folder, and the chain of its finished stages."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, TypeVar

from pcaqs_airflow import __version__
from pcaqs_airflow.config import HIDDEN, OPTIONS, STAGES, Settings
from pcaqs_airflow.config.uses import default_workdir
from pcaqs_airflow.engines import Engine, Progress, open_engine
from pcaqs_airflow.errors import ArtifactError, SettingsError
from pcaqs_airflow.io.registry import open_sink
from pcaqs_airflow.io.sink import PublicationMarker, Sink
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.runs.folder import Manifest, RunFolder, folder_name
from pcaqs_airflow.storage import Connections, locate
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    settings: Settings
    run: RunFolder
    connections: Connections
    engine: Engine

    @classmethod
    def of(
        cls,
        settings: Settings,
        run_name: str,
        connections: Connections,
        progress: Progress | None = None,
    ) -> Job:
        """The run `job/run` in the workdir."""
        run = RunFolder(locate(settings.require("workdir"), connections), run_name)
        return cls(settings, run, connections, open_engine(settings, connections, progress))

    @classmethod
    def open(
        cls,
        options: Mapping[str, Any],
        run_name: str,
        connections: Connections,
        progress: Progress | None = None,
        *,
        after: str | None = None,
    ) -> Job:
        """The same, from options as given. Those not given are those of stage `after`."""
        workdir = Settings.parse({"workdir": options.get("workdir")}).require("workdir")
        run = RunFolder(locate(workdir, connections), run_name)
        recorded = manifest.options if after and (manifest := run.manifest(after)) else {}
        inherited = {name: value for name, value in recorded.items() if value != HIDDEN}
        settings = Settings.parse({**inherited, **options})
        return cls(settings, run, connections, open_engine(settings, connections, progress))

    @classmethod
    def standalone(
        cls, settings: Settings, connections: Connections, progress: Progress | None = None
    ) -> Job:
        """A new run outside Airflow. Runs with the same destination are one job."""
        now, place = datetime.now(UTC), redact(str(open_sink(settings, connections).place))
        job = folder_name(place, label=place.partition("?")[0].rpartition("/")[2])
        name = f"{job}/{now:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:6]}"
        workdir, as_of = settings.workdir or default_workdir(), settings.as_of or now
        return cls.of(replace(settings, workdir=workdir, as_of=as_of), name, connections, progress)

    @property
    def reference(self) -> dict[str, Any]:
        """How another process finds this run."""
        return {"workdir": str(self.run.workdir), "run": self.run.name}

    @cached_property
    def sink(self) -> Sink:
        return open_sink(self.settings, self.connections)

    def published_marker(self) -> PublicationMarker | None:
        """That of the sample which the destination holds, if the job names a destination."""
        existing = self.sink.existing_output() if self.settings.destination else None
        return existing.marker if existing else None

    def published_run(self) -> RunFolder | None:
        marker = self.published_marker()
        return RunFolder(self.run.workdir, marker.run) if marker else None

    def begin(self, stage: str) -> StageAttempt:
        """Check that every earlier stage has finished and still holds, then start `stage`."""
        earlier: dict[str, Manifest] = {}
        upstream = None
        for name in STAGES[: STAGES.index(stage)]:
            earlier[name] = self._finished(name, upstream, needed_by=stage)
            upstream = earlier[name].fingerprint
        self.run.mark_running()
        self.run.drop_manifest(stage)
        return StageAttempt(self, stage, earlier, upstream)

    def _finished(self, stage: str, upstream: str | None, needed_by: str) -> Manifest:
        manifest = self.run.manifest(stage)
        if manifest is None:
            raise ArtifactError(
                f"{needed_by} needs the result of {stage}, which {self.run.location} lacks. "
                f"Run {stage} first, and check that every task sees the same workdir."
            )
        remedy = f"Clear the {stage} task and those after it."
        if manifest.upstream != upstream:
            raise ArtifactError(f"The result of {stage} is void: its input was made anew. {remedy}")
        now = self.settings.public()
        for name, option in OPTIONS.items():
            changed = now.get(name) != manifest.options.get(name)
            if changed and option.stage == stage and not option.private:
                raise SettingsError(f"{name} has changed since {stage} ran with it. {remedy}")
        return manifest


@dataclass(frozen=True)
class StageAttempt:
    """A stage under way. `earlier` has the manifests of the stages before it."""

    job: Job
    stage: str
    earlier: dict[str, Manifest]
    upstream: str | None
    started: float = field(default_factory=time.monotonic)

    @property
    def store(self) -> ArtifactStore:
        return self.job.run.store(self.stage)

    def load(self, stage: str, name: str, kind: type[T]) -> T:
        return self.job.run.load(self.earlier[stage], name, kind)

    def finish(self, facts: dict[str, Any], files: list[ArtifactRef]) -> dict[str, Any]:
        """Write the manifest, and return the run's reference with `facts`, which must be small."""
        self.job.run.write_manifest(
            Manifest(
                run=self.job.run.name,
                stage=self.stage,
                upstream=self.upstream,
                options=self.job.settings.public(),
                facts=facts,
                files=files,
                finished_at=datetime.now(UTC).isoformat(),
                seconds=round(time.monotonic() - self.started, 3),
                product_version=__version__,
            )
        )
        return {**self.job.reference, "stage": self.stage, **facts}
