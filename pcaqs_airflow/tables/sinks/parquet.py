"""One Parquet file, which any reader opens directly."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import pyarrow as pa

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.storage import BLOCK_BYTES, Location
from pcaqs_airflow.tables.parquet import open_parquet
from pcaqs_airflow.tables.sinks.base import STAMP_KEY, Occupant, ShouldWrite, StagedSample, Stamp


@dataclass(frozen=True)
class ParquetSink:
    place: Location
    single_file = True

    def check(self, schema: pa.Schema) -> None:
        """The staged sample is already Parquet."""

    def occupant(self) -> Occupant | None:
        if self.place.info() is None:
            return None
        try:
            with open_parquet(self.place) as parquet:
                footer = parquet.metadata.metadata or {}
        except SourceError:
            return Occupant(None)
        return Occupant(Stamp.from_json(footer.get(STAMP_KEY.encode())))

    def publish(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        if not should_write(self.occupant()):
            return
        (part,) = sample.parts
        digest = hashlib.sha256()
        with (sample.shelf.folder / part.name).open() as staged, self.place.create() as target:
            while block := staged.read(BLOCK_BYTES):
                digest.update(block)
                target.write(block)
            sample.shelf.check(part, digest.hexdigest())
