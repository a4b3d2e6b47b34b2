"""Pushdown on PostgreSQL with TPC-H lineitem: what leaves the server, the quality, and the time.

    python -m benchmarks.pushdown [--scale 1] [--seeds 3] [--parts traffic quality speed]
        [--release FOLDER]

It needs `tpchgen-cli` and PostgreSQL's server. `--release` is a checkout of the release to time
against. Without it, the time is compared with this version's full read.
"""

from __future__ import annotations

import argparse
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import harmonic_mean

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

import pcaqs_airflow
from benchmarks.process import Cost, measure, side_by_side
from tests.servers import Database, running_postgres

RATE = 0.01
_LINK_BYTES_PER_SECOND = 100e6 / 8
_GROUPS = ["linenumber", "quantity", "discount", "tax", "returnflag", "linestatus"]
_GROUPS += ["shipinstruct", "shipmode"]
_NUMBERS = ["orderkey", "partkey", "suppkey", "quantity", "extendedprice"]
_TABLE = """CREATE TABLE lineitem (
    l_orderkey bigint, l_partkey bigint, l_suppkey bigint, l_linenumber int,
    l_quantity numeric(15, 2), l_extendedprice numeric(15, 2), l_discount numeric(15, 2),
    l_tax numeric(15, 2), l_returnflag text, l_linestatus text, l_shipdate date, l_commitdate date,
    l_receiptdate date, l_shipinstruct text, l_shipmode text, l_comment text)"""


def load(database: Database, folder: Path, scale: float) -> Path:
    program = Path(sys.executable).with_name("tpchgen-cli")
    command = [program, "parquet", "-s", str(scale), "--tables=lineitem", f"--output-dir={folder}"]
    subprocess.run(command, check=True)
    database.run(_TABLE)
    rows = duckdb.read_parquet(str(folder / "lineitem.parquet")).to_arrow_reader(65_536)
    with closing(database.connect()) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("lineitem", rows, "append")
    database.run("VACUUM ANALYZE lineitem", "CREATE EXTENSION pg_stat_statements")
    return folder / "lineitem.parquet"


def run(database: Database, folder: Path, **options: object) -> tuple[dict, Path]:
    own = Path(tempfile.mkdtemp(dir=folder))
    source, sample = f"{database.uri}?table=lineitem", own / "sample.parquet"
    return pcaqs_airflow.run(source, sample, rate=RATE, workdir=own / "work", **options), sample


def traffic(database: Database, folder: Path) -> None:
    """By the server's own statistics, which count the catalog rows that each connection reads."""
    database.rows("SELECT pg_stat_reset()::text, pg_stat_statements_reset()::text")
    result, _ = run(database, folder)
    time.sleep(2)  # The server's processes report as they end.
    ((sent,),) = database.rows("SELECT sum(rows)::int8 FROM pg_stat_statements")
    ((read,),) = database.rows("SELECT sum(seq_tup_read)::int8 FROM pg_stat_user_tables")
    rows = result["source_rows"]
    print(f"Rows that left: {sent / rows:.2%} (reported: {result['rows_fetched'] / rows:.2%})")
    print(f"Scans: {read / rows:.2f}")


def query_errors(whole: Path, sample: Path) -> list[float]:
    """Squared errors of group averages and of two-way counts, each over that of one row."""
    run_sql = duckdb.connect().sql
    averages, counts = [], []
    for group in _GROUPS:
        numbers = [name for name in _NUMBERS if name != group]
        listed = ", ".join(f"avg(l_{n}) {n}, var_pop(l_{n}) {n}_var" for n in numbers)
        side = f"(SELECT l_{group} g, count(*) n, {listed} FROM '{{}}' GROUP BY g)"
        errors = ", ".join(f"avg((s.{n} - w.{n}) ** 2 * s.n / w.{n}_var)" for n in numbers)
        joined = f"{side.format(whole)} w JOIN {side.format(sample)} s USING (g)"
        averages += run_sql(f"SELECT {errors} FROM {joined}").fetchall()[0]
    for first, second in combinations(_GROUPS, 2):
        side = f"(SELECT l_{first} a, l_{second} b, count(*) n FROM '{{}}' GROUP BY ALL)"
        joined = f"{side.format(whole)} w LEFT JOIN {side.format(sample)} s USING (a, b)"
        error = f"avg((coalesce(s.n, 0) - {RATE} * w.n) ** 2 / ({RATE} * w.n))"
        counts += run_sql(f"SELECT {error} FROM {joined}").fetchall()[0]
    return [sum(averages) / len(averages), sum(counts) / len(counts)]


def quality(database: Database, whole: Path, folder: Path, seeds: int) -> None:
    """Every sample is judged against the whole table, with one set of projections."""
    gains: dict[str, list[float]] = {"full read": [], "pushdown": [], "pushdown, as reported": []}
    errors: dict[str, list[list[float]]] = {"pushdown": [], "BERNOULLI": []}
    for seed in range(seeds):
        full = folder / f"full-{seed}.parquet"
        pcaqs_airflow.run(whole, full, rate=RATE, seed=seed, workdir=folder / "work")
        result, pushed = run(database, folder, seed=seed)
        for name, sample in (("full read", full), ("pushdown", pushed)):
            gains[name].append(pcaqs_airflow.compare(whole, sample).metrics["energy"].gain)
        gains["pushdown, as reported"].append(result["metrics"]["energy"]["gain"])
        errors["pushdown"].append(query_errors(whole, pushed))
        pq.write_table(_bernoulli(database, seed), folder / "bernoulli.parquet")
        errors["BERNOULLI"].append(query_errors(whole, folder / "bernoulli.parquet"))
    for name, each in gains.items():
        print(f"Energy gain, {name}: {harmonic_mean(each):.1f}", [round(g, 1) for g in each])
    for place, kind in enumerate(("group averages", "two-way counts")):
        ours, theirs = (sum(e[place] for e in errors[name]) for name in ("pushdown", "BERNOULLI"))
        print(f"Squared error of {kind}, BERNOULLI's over ours: {theirs / ours:.1f}")


def _bernoulli(database: Database, seed: int) -> pa.Table:
    numbers = [f"l_{name}::float8" for name in {*_NUMBERS, *_GROUPS[:4]}]
    listed = ", ".join([*numbers, *(f"l_{name}" for name in _GROUPS[4:])])
    query = (
        f"SELECT {listed} FROM lineitem TABLESAMPLE BERNOULLI ({100 * RATE}) REPEATABLE ({seed})"
    )
    with closing(database.connect()) as connection, connection.cursor() as cursor:
        return cursor.execute(query).fetch_arrow_table()


@contextmanager
def slow_link(database: Database) -> Iterator[Database]:
    """The same database, behind a proxy on loopback that passes 100 Mbit/s."""

    def forward(source: socket.socket, target: socket.socket) -> None:
        free = 0.0
        with suppress(OSError):
            while data := source.recv(2**16):
                free = max(free, time.monotonic() - 0.02) + len(data) / _LINK_BYTES_PER_SECOND
                time.sleep(max(free - time.monotonic(), 0))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", database.port)) as server:
                threading.Thread(target=forward, args=(self.request, server), daemon=True).start()
                forward(server, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield replace(database, port=proxy.server_address[1])
        proxy.shutdown()


def speed(database: Database, folder: Path, release: Path | None, rounds: int) -> None:
    def timed(uri: str, code: Path, *options: str) -> Cost:
        own = tempfile.mkdtemp(dir=folder)
        places = [f"{uri}?table=lineitem", f"{own}/sample.parquet", "--workdir", f"{own}/work"]
        command = [sys.executable, "-P", "-m", "pcaqs_airflow", "run", *places, "--rate", RATE]
        return measure([*command, *options], PYTHONPATH=str(code))

    here = Path(pcaqs_airflow.__file__).parents[1]
    other = [release] if release else [here, "--no-pushdown"]
    with slow_link(database) as far:
        for link, uri in (("loopback", database.uri), ("100 Mbit/s", far.uri)):
            jobs = {"ours": partial(timed, uri, here), "other": partial(timed, uri, *other)}
            ours, theirs = (cost.seconds for cost in side_by_side(jobs, rounds).values())
            print(f"{link}: {ours:.1f} s against {theirs:.1f} s, a ratio of {ours / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--seeds", type=int, default=3, help="Also the rounds of timing.")
    parser.add_argument("--parts", nargs="+", default=["traffic", "quality", "speed"])
    parser.add_argument("--release", type=Path)
    given = parser.parse_args()
    with (
        running_postgres("shared_preload_libraries=pg_stat_statements") as database,
        tempfile.TemporaryDirectory() as name,
    ):
        whole = load(database, Path(name), given.scale)
        if "traffic" in given.parts:
            traffic(database, Path(name))
        if "quality" in given.parts:
            quality(database, whole, Path(name), given.seeds)
        if "speed" in given.parts:
            speed(database, Path(name), given.release, given.seeds)


if __name__ == "__main__":
    main()
