"""Reading the staged sample into a destination: checksummed, and with every value intact."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.io.conversion import convert
from pcaqs_airflow.io.driver_errors import TransientError
from pcaqs_airflow.io.sink import StagedSample
from pcaqs_airflow.storage import BLOCK_BYTES
from pcaqs_airflow.storage.artifacts import ArtifactRef

_MOST_RACES = 20


def copy_verified(sample: StagedSample, part: ArtifactRef, *, to: IO[bytes]) -> None:
    """Copy a part, and raise if the bytes that went through are not those that passed."""
    digest = hashlib.sha256()
    try:
        staged = (sample.store.folder / part.name).open()
    except FileNotFoundError:
        raise sample.store.fault(part, "is missing") from None
    with staged:
        while block := staged.read(BLOCK_BYTES):
            digest.update(block)
            to.write(block)
    sample.store.check(part, digest.hexdigest())


@contextmanager
def loaded(
    sample: StagedSample, schema: pa.Schema, *checks: Callable[[pa.RecordBatch], None]
) -> Iterator[pa.RecordBatchReader]:
    """The sample's rows as `schema`. A fault in them is raised without a driver's wrapping.

    `checks` raise for staged values that the destination would change.
    """
    faults: list[Exception] = []

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            for batch in _staged_batches(sample):
                for check in checks:
                    check(batch)
                yield convert(batch, schema)
        except Exception as error:
            faults.append(error)
            raise

    try:
        yield pa.RecordBatchReader.from_batches(schema, batches())
    except Exception:
        if not faults:
            raise
    if faults:
        raise faults[0] from None


def _staged_batches(sample: StagedSample) -> Iterator[pa.RecordBatch]:
    for part in sample.parts:
        with tempfile.TemporaryFile() as private:
            copy_verified(sample, part, to=private)
            parquet = pq.ParquetFile(private, pre_buffer=False)
            for group in range(parquet.num_row_groups):
                yield from parquet.iter_batches(row_groups=[group], use_threads=False)


def until_committed(attempt: Callable[[], bool], place: object) -> None:
    """Decide and write again whenever `attempt` reports that another writer got in first."""
    if not any(attempt() for _ in range(_MOST_RACES)):
        raise TransientError(f"Other writers kept changing {place}.")
