"""A folder of files that are only ever read back against their checksums."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import TypeVar

from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.storage import Location, codec

T = TypeVar("T")


@dataclass(frozen=True)
class ArtifactRef:
    """The receipt for one file."""

    name: str
    sha256: str


@dataclass(frozen=True)
class ArtifactStore:
    """One stage's folder. Workers get it too, and write their own files."""

    folder: Location

    def put_bytes(self, name: str, data: bytes) -> ArtifactRef:
        (self.folder / name).write_bytes(data)
        return ArtifactRef(name, hashlib.sha256(data).hexdigest())

    def get_bytes(self, stored: ArtifactRef) -> bytes:
        try:
            data = (self.folder / stored.name).read_bytes()
        except FileNotFoundError:
            raise self.fault(stored, "is missing") from None
        self.check(stored, hashlib.sha256(data).hexdigest())
        return data

    def put(self, name: str, value: object) -> ArtifactRef:
        """Store a dataclass as NPZ."""
        return self.put_bytes(name, codec.to_npz(value))

    def get(self, stored: ArtifactRef, kind: type[T]) -> T:
        return codec.from_npz(kind, self.get_bytes(stored))

    def verified(self, stored: ArtifactRef) -> Location:
        """The place of a file too large for memory, once its checksum is confirmed."""
        file = self.folder / stored.name
        try:
            self.check(stored, file.checksum())
        except FileNotFoundError:
            raise self.fault(stored, "is missing") from None
        return file

    def check(self, stored: ArtifactRef, sha256: str) -> None:
        if sha256 != stored.sha256:
            raise self.fault(stored, "has changed since it was written")

    def fault(self, stored: ArtifactRef, what: str) -> ArtifactError:
        return ArtifactError(
            f"{self.folder / stored.name} {what}. "
            f"Clear the {self.folder.name} task and those after it, or run the job again."
        )
