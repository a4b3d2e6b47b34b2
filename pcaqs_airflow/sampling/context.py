"""What every way to draw works with."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.strata import Grid
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.scratch import ScratchFile, ScratchTable
from pcaqs_airflow.sampling.profile import TableProfile
from pcaqs_airflow.storage.artifacts import ArtifactStore

SURVIVORS = "survivors"
"""The folder for a draw's working files. They hold rows that are not in the sample."""


@dataclass(frozen=True)
class DrawContext:
    """A function that goes to the workers must not hold this, since an engine cannot be sent.

    Attributes:
        folder: Where in `store` this draw writes. A draw inside another has its own.
    """

    profile: TableProfile
    grid: Grid
    config: SamplingConfig
    engine: Engine
    store: ArtifactStore
    folder: str = SURVIVORS

    def within(self, name: str) -> DrawContext:
        """The context of a further draw, with a folder and random numbers of its own."""
        return replace(self, folder=f"{self.folder}/{name}")

    def table(self, files: Iterable[ScratchFile]) -> ScratchTable:
        """Files of this context's store, as a table."""
        return ScratchTable(self.store, list(files), self.profile.chunk_rows)
