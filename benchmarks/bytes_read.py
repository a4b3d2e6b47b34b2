"""How many bytes a gated run reads, as a multiple of its source's size.

    python -m benchmarks.bytes_read [--millions 10] [--only local s3]

Local reads are all that the process reads after a warm-up, as Linux counts them. S3 reads are
all that moto serves on loopback. Both include the workdir and the destination.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from threading import Thread
from typing import Any

import fsspec
import psutil
import pyarrow.parquet as pq
from deltalake import write_deltalake
from moto.server import DomainDispatcherApplication, create_backend_app
from pyiceberg.catalog import load_catalog
from werkzeug.serving import make_server

import pcaqs_airflow
from benchmarks.sources import parts
from benchmarks.synthetic import ROWS_PER_GROUP

TARGET = 1.4
RATE = 0.01
_KEY, _REGION = "dummy", "eu-west-1"


@contextmanager
def counting_s3() -> Iterator[tuple[str, Callable[[], int]]]:
    """An S3 endpoint with the bucket `lake`, and a function that gives the bytes served so far."""
    moto, sizes = DomainDispatcherApplication(create_backend_app), []

    def counting(environ: dict[str, Any], start_response: Any) -> list[bytes]:
        body = list(moto(environ, start_response))
        sizes.append(0 if environ["REQUEST_METHOD"] == "HEAD" else sum(map(len, body)))
        return body

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, counting, threaded=True)
    Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    keys = {"key": _KEY, "secret": _KEY, "client_kwargs": {"region_name": _REGION}}
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint, **keys}
    fsspec.filesystem("s3").mkdir("lake")
    try:
        yield endpoint, lambda: sum(sizes)
    finally:
        server.shutdown()


def load_parquet(rows: int, folder: str, scratch: str, endpoint: str) -> str:
    for index, part in enumerate(parts(rows)):
        with fsspec.open(f"{folder}/{index:04}.parquet", "wb") as file:
            pq.write_table(part, file, row_group_size=ROWS_PER_GROUP)
    return folder


def load_delta(rows: int, folder: str, scratch: str, endpoint: str) -> str:
    keys = {"aws_access_key_id": _KEY, "aws_secret_access_key": _KEY, "aws_region": _REGION}
    options = {"aws_endpoint_url": endpoint, "aws_allow_http": "true", **keys} if endpoint else None
    for part in parts(rows):
        write_deltalake(folder, part, mode="append", storage_options=options)
    return f"delta+{folder}" if endpoint else f"delta://{folder}"


def load_iceberg(rows: int, folder: str, scratch: str, endpoint: str) -> str:
    properties = {"uri": f"sqlite:///{scratch}/{uuid.uuid4().hex}.db", "warehouse": folder}
    if endpoint:
        properties |= {"s3.endpoint": endpoint, "s3.region": _REGION}
        properties |= {"s3.access-key-id": _KEY, "s3.secret-access-key": _KEY}
    with closing(load_catalog("c", **properties)) as catalog:
        catalog.create_namespace("db")
        for part in parts(rows):
            catalog.create_table_if_not_exists("db.t", part.schema).append(part)
    return "iceberg://c/db.t?" + "&".join(map("=".join, properties.items()))


def ratios(
    rows: int, root: str, scratch: str, endpoint: str, count: Callable[[], int]
) -> Iterator[tuple[str, float]]:
    """Load the table into each system, and count the bytes of a run on it."""
    store = fsspec.core.url_to_fs(root)[0]
    half = f'"{next(parts(1)).column_names[1]}" > 0'  # No statistics can answer this.
    for name, load in {
        "Parquet": load_parquet,
        "Delta": load_delta,
        "Iceberg": load_iceberg,
    }.items():
        folder = f"{root}/{name}"
        source = load(rows, f"{folder}/source", scratch, endpoint)
        store.invalidate_cache()
        size = store.du(f"{folder}/source")
        for where in (None, half) if name == "Parquet" else (None,):
            work, before = f"{folder}/{uuid.uuid4().hex}", count()
            pcaqs_airflow.run(source, f"{work}.parquet", workdir=work, rate=RATE, where=where)
            label, ratio = name + (" with `where`" if where else ""), (count() - before) / size
            print(f"{rows:,} rows in {root}, {label}: {ratio:.3f}", file=sys.stderr)
            yield label, ratio
        store.rm(folder, recursive=True)


def read_locally() -> int:
    return psutil.Process().io_counters().read_chars


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--millions", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=["local", "s3"], default=["local", "s3"])
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    rows, found = arguments.millions * 10**6, {}
    with tempfile.TemporaryDirectory(prefix="pcaqs-bytes-") as scratch:
        if "local" in arguments.only:
            list(ratios(20_000, scratch, scratch, "", read_locally))  # Imports are reads too.
            found["Local"] = dict(ratios(rows, scratch, scratch, "", read_locally))
        if "s3" in arguments.only:
            with counting_s3() as (endpoint, served):
                found["S3"] = dict(ratios(rows, "s3://lake", scratch, endpoint, served))
    print(f"{rows:,} rows of 32 columns at rate {RATE}. The target is {TARGET}.\n")
    print(f"| Source | {' | '.join(found)} |\n|---|{'--:|' * len(found)}")
    for name in next(iter(found.values())):
        print(f"| {name} | {' | '.join(f'{column[name]:.2f}' for column in found.values())} |")


if __name__ == "__main__":
    main()
