"""A file of a source, as it was when the run began."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.storage import Location, version_of


@dataclass(frozen=True)
class DataFile:
    """One version of a file.

    Attributes:
        version: The store's mark of the content. It is empty for a file of a Delta or Iceberg
            table, which never changes.
        partition: Values of the columns that are stored outside the file, as text.
    """

    path: str
    size: int
    version: str
    partition: dict[str, str | None] = field(default_factory=dict)

    def check_unchanged(self, root: Location) -> None:
        """Raise SourceError if the store no longer holds this version."""
        location = root.at(self.path)
        info = location.info()
        if info and info["size"] == self.size and self.version in ("", version_of(info)):
            return
        raise SourceError(
            f"{location} {'changed' if info else 'was removed'} after the run took its snapshot. "
            "Clear the first task (fit_pca) and those after it, or run the job again."
        )


def digest(*values: object) -> str:
    """A short text that is the same whenever `values` are."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def describe(files: Sequence[DataFile]) -> str:
    """A line for the report, which changes whenever a file does."""
    listing = digest([(file.path, file.size, file.version) for file in files])[:12]
    count = f"{len(files):,} file{'s' * (len(files) != 1)}"
    return f"{count}, {sum(file.size for file in files) / 1e6:,.1f} MB, listing {listing}"
