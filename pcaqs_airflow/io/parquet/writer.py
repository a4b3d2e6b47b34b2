"""One Parquet file, which any reader opens directly."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pcaqs_airflow.errors import AccessError, DestinationError, SettingsError, SourceError
from pcaqs_airflow.io.loading import copy_verified, until_committed
from pcaqs_airflow.io.parquet.files import open_parquet
from pcaqs_airflow.io.parquet.local_file import LocalFile
from pcaqs_airflow.io.sink import (
    MARKER_KEY,
    ExistingOutput,
    PublicationMarker,
    ShouldWrite,
    StagedSample,
)
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.storage import S3_SCHEMES, Connections, Location, locate, only_over, version_of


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
            LocalFile(self.place.path).check_folder()
        elif self.place.scheme in S3_SCHEMES and not info:
            with suppress(AccessError):  # Access is often granted to a prefix alone.
                if not self.place.at(self.place.path.partition("/")[0]).info():
                    raise DestinationError(f"The bucket of {self.place} is missing. Create it.")

    def existing_output(self) -> ExistingOutput | None:
        return self._look()[0]

    def publish(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        self.check(sample.schema)
        if len(sample.parts) > 1:
            raise DestinationError(
                f"This sample was staged in parts, for a table, and {self.place} is one file. "
                "Clear the sample task and those after it, with this destination."
            )
        with self.place.faults_sorted("write"):
            if self.place.is_local:
                self._publish_locally(sample, should_write)
            else:
                until_committed(lambda: self._try_upload(sample, should_write), self.place)

    def _look(self) -> tuple[ExistingOutput | None, Mapping[str, Any] | None]:
        """The existing and its details, read again if it is replaced meanwhile."""
        info = self.place.info()
        while info and info["type"] != "directory":
            try:
                with open_parquet(self.place, size=info["size"]) as parquet:
                    marker = PublicationMarker.from_json(
                        (parquet.metadata.metadata or {}).get(MARKER_KEY.encode())
                    )
            except (SourceError, FileNotFoundError):
                marker = None
            except OSError:  # S3 refuses to go on with a file that has been replaced.
                if self._is_still(info):
                    raise
                marker = None
            if self._is_still(info):
                return ExistingOutput(marker), info
            info = self.place.info()
        return (ExistingOutput(None) if info else None), None

    def _publish_locally(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        target = LocalFile(self.place.path)
        with target.locked():
            if should_write(self.existing_output()):
                with target.replaced() as file:
                    copy_verified(sample, *sample.parts, to=file)

    def _try_upload(self, sample: StagedSample, should_write: ShouldWrite) -> bool:
        existing, seen = self._look()
        if not should_write(existing):
            return True
        try:
            with self.place.create(**only_over(self.place.scheme, seen)) as file:
                copy_verified(sample, *sample.parts, to=file)
                # In a store that takes no conditions, this leaves a rival only the commit itself.
                if not self._is_still(seen):
                    raise FileExistsError(str(self.place))
        except OSError:
            if self._is_still(seen):
                raise
            return False
        return True

    def _is_still(self, seen: Mapping[str, Any] | None) -> bool:
        now = self.place.info()
        return version_of(now) == version_of(seen) if now and seen else now == seen
