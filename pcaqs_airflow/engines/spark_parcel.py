"""Work packed for executors, and run there. A parcel holds credentials, so it is never stored."""

from __future__ import annotations

import inspect
import io
import pickle
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
from fsspec import AbstractFileSystem
from numba.core.dispatcher import Dispatcher
from pyspark import cloudpickle

from pcaqs_airflow.engines.base import Shard
from pcaqs_airflow.engines.threads import single_threaded_blas
from pcaqs_airflow.errors import PcaqsError, SettingsError
from pcaqs_airflow.storage import S3_SCHEMES, Location
from pcaqs_airflow.storage.s3 import S3Access

OUTCOME_COLUMNS = "shard long, place long, piece binary"
_PIECE_BYTES = 2**20  # Far below any limit on a message.


def pack(function: Callable[[Any], Any], shards: Sequence[Shard[Any]]) -> bytes:
    """In the driver: the work, with its stores in a form that executors can open."""
    buffer = io.BytesIO()
    _Packer(buffer).dump((function, shards))
    return buffer.getvalue()


def run_shards(parcel: bytes, numbers: Iterable[int]) -> Iterator[pa.RecordBatch]:
    """In an executor: the outcomes of some of a parcel's shards, as rows of OUTCOME_COLUMNS.

    A permanent failure is an outcome too, since Spark would retry it and bury it in a stack trace.
    """
    for number in numbers:
        results, failure = [], None
        try:
            function, shards = _unpack(parcel)
            with single_threaded_blas():
                for item in shards[number]:
                    results.append(function(item))
        except PcaqsError as error:
            failure = error
        data = pickle.dumps((results, failure), pickle.HIGHEST_PROTOCOL)
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            yield pa.record_batch({"shard": [number], "place": [start], "piece": [piece]})
        if failure:
            return


def read_outcome(pieces: Iterable[bytes]) -> Iterator[Any]:
    """In the driver: one shard's results, and then its failure if it had one."""
    results, failure = pickle.loads(b"".join(pieces))
    yield from results
    if failure:
        raise failure


_unpack = lru_cache(maxsize=1)(pickle.loads)


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Location):
            return _reduce_location(value)
        if isinstance(value, Dispatcher):  # By name, or each executor would compile it anew.
            plain = inspect.unwrap(value)
            return pkgutil.resolve_name, (f"{plain.__module__}:{plain.__qualname__}",)
        return super().reducer_override(value)


def _reduce_location(location: Location) -> Any:
    fs = location.fs
    if location.is_local:
        path = Path(location.path)
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        return _shared_location, (fs, location.path, str(existing))
    if not (location.conn_id and location.scheme in S3_SCHEMES):
        return NotImplemented  # fsspec opens the store again with the same arguments.
    from botocore import UNSIGNED

    access, config = S3Access.of(fs), dict(fs.config_kwargs)
    if config.get("signature_version") is UNSIGNED:
        raise SettingsError(
            f"The connection {location.conn_id!r} does not sign its own requests, so Spark's "
            "executors cannot use it. Use a connection with keys or a role."
        )
    options = {"config_kwargs": config, "s3_additional_kwargs": fs.s3_additional_kwargs}
    address = location.path, location.scheme, location.conn_id
    return _s3_location, (type(fs), access, options, *address)


def _shared_location(fs: AbstractFileSystem, path: str, existing: str) -> Location:
    if not Path(existing).exists():
        raise SettingsError(
            f"{path} is on the driver's own disk, and Spark's executors cannot see it. Keep the "
            "source and the workdir in a store such as S3, or on a mount that every machine has."
        )
    return Location(fs, path)


def _s3_location(
    kind: type[AbstractFileSystem], access: S3Access, options: dict[str, Any], *address: str
) -> Location:
    fs = kind(
        anon=access.key is None,
        key=access.key,
        secret=access.secret,
        token=access.token,
        endpoint_url=access.endpoint,
        client_kwargs={"region_name": access.region},
        use_listings_cache=False,  # Other machines write here too.
        **options,
    )
    return Location(fs, *address)
