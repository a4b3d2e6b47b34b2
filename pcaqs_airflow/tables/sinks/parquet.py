"""One Parquet file, which any reader opens directly."""

from __future__ import annotations

import fcntl
import glob
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from pcaqs_airflow.errors import DestinationError, SettingsError, SourceError
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.storage import (
    BLOCK_BYTES,
    S3_SCHEMES,
    Connections,
    Location,
    locate,
    version_of,
)
from pcaqs_airflow.tables.parquet import open_parquet
from pcaqs_airflow.tables.sinks.base import STAMP_KEY, Occupant, ShouldWrite, StagedSample, Stamp
from pcaqs_airflow.tables.sinks.loading import copy_verified, until_committed


@dataclass(frozen=True)
class ParquetSink:
    place: Location
    single_file = True

    @classmethod
    def at(cls, uri: str, connections: Connections) -> ParquetSink:
        if not uri.lower().endswith(".parquet"):
            raise SettingsError(
                f"The destination {redact(uri)} is neither a file ending in .parquet nor a table "
                "(postgresql://, duckdb://, delta://, iceberg:// or sql://)."
            )
        return cls(locate(uri, connections))

    def check(self, schema: pa.Schema) -> None:
        """The staged sample is already Parquet, so only the path can be wrong."""
        if (info := self.place.info()) and info["type"] == "directory":
            raise DestinationError(f"{self.place} is a folder. Remove it, or choose another name.")
        if self.place.is_local:
            folder = next(path for path in Path(self.place.path).resolve().parents if path.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise DestinationError(f"{self.place} cannot be made in {folder}. Choose another.")
        elif self.place.scheme in S3_SCHEMES and not info:
            with suppress(PermissionError):
                if not self.place.fs.exists(self.place.path.partition("/")[0]):
                    raise DestinationError(f"The bucket of {self.place} is missing. Create it.")

    def occupant(self) -> Occupant | None:
        with self._permitted():
            return self._look()[0]

    def publish(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        self.check(sample.schema)
        with self._permitted():
            if self.place.is_local:
                self._publish_locally(sample, should_write)
            else:
                until_committed(lambda: self._try_upload(sample, should_write), self.place)

    @contextmanager
    def _permitted(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise DestinationError(
                f"Access to {self.place} is denied ({error}). Grant it."
            ) from None

    def _look(self) -> tuple[Occupant | None, str | None]:
        """The occupant and its version, read again if it is replaced meanwhile."""
        info = self.place.info()
        while info and info["type"] != "directory":
            try:
                with open_parquet(self.place, size=info["size"]) as parquet:
                    stamp = Stamp.from_json(
                        (parquet.metadata.metadata or {}).get(STAMP_KEY.encode())
                    )
            except (SourceError, FileNotFoundError):
                stamp = None
            before, info = version_of(info), self.place.info()
            if info and version_of(info) == before:
                return Occupant(stamp), before
        return (Occupant(None) if info else None), None

    def _publish_locally(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        target = Path(self.place.path).resolve()  # A link stays a link.
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target.with_name(f".{target.name[:200]}.lock")):
            if not should_write(self.occupant()):
                return
            for left_by_a_kill in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
                left_by_a_kill.unlink()
            with self.place.at(str(target)).create() as file:
                copy_verified(sample, *sample.parts, to=file)
                if target.exists():
                    os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
                file.flush()
                os.fsync(file.fileno())

    def _try_upload(self, sample: StagedSample, should_write: ShouldWrite) -> bool:
        occupant, version = self._look()
        if not should_write(occupant):
            return True
        if self.place.scheme not in S3_SCHEMES:
            with self.place.create() as file:
                copy_verified(sample, *sample.parts, to=file)
            return True
        # s3fs passes the condition to whichever call commits: PUT or CompleteMultipartUpload.
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        upload = self.place.fs.open(self.place.path, "wb", block_size=BLOCK_BYTES, **condition)
        try:
            copy_verified(sample, *sample.parts, to=upload)
            upload.close()
        except BaseException as error:
            upload.closed = True  # Or it would commit when it is collected.
            with suppress(Exception):
                upload.discard()
            if isinstance(error, OSError) and self._look()[1] != version:
                return False
            raise
        return True


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock that the system frees if the process dies, and leave no file behind."""
    while True:
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                continue
            if is_current:  # Else the last holder removed it while this one waited.
                try:
                    yield
                finally:
                    path.unlink()
                return
