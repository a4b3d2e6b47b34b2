"""Incremental refresh: what it costs, and how good its samples stay.

    python -m benchmarks.refresh gains TABLE.parquet   # 70% of a table, then 30 additions of 1%
    python -m benchmarks.refresh speed FOLDER          # a large table of files, and 1% more
    python -m benchmarks.refresh year                  # 365 daily runs

`speed` takes the 30-million-row table that `python -m benchmarks.speed` makes, and needs an idle
machine. It links to the table's files, and does not change them.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq

import pcaqs_airflow
from benchmarks.process import PCAQS, Cost, measure, side_by_side
from benchmarks.synthetic import ROWS_PER_GROUP, synthetic_table


def gains(folder: Path, table: Path, rate: float, seeds: int) -> None:
    whole, found = pq.read_table(table), {"Drawn afresh": [], "After 30 additions": []}
    whole = whole.append_column("row", [np.arange(len(whole))])
    ends = [round(len(whole) * percent / 100) for percent in range(70, 101)]
    for seed in range(seeds):
        source, out = folder / f"source-{seed}", folder / f"sample-{seed}.parquet"
        source.mkdir()
        options = {"rate": rate, "seed": seed, "workdir": folder / "runs", "accept_drift": True}
        kept = set()
        for day, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            pq.write_table(whole[start:end], source / f"{day:02}.parquet")
            result = pcaqs_airflow.run(source, out, incremental=True, job=f"kept-{seed}", **options)
            before, kept = kept, set(pd.read_parquet(out, columns=["row"])["row"])
            assert before <= kept and abs(len(kept) - rate * end) <= 1
        found["After 30 additions"].append(_gains(result))
        fresh = pcaqs_airflow.run(
            source, folder / f"fresh-{seed}.parquet", job=f"{seed}", **options
        )
        found["Drawn afresh"].append(_gains(fresh))
    rows = {name: 1 / (1 / pd.DataFrame(some)).mean() for name, some in found.items()}
    print(pd.DataFrame(rows).T.round(1))


def speed(folder: Path, table: Path, rate: float, seeds: int) -> None:
    source, out, saved = folder / "source", folder / "out", folder / "saved"
    source.mkdir()
    for file in table.iterdir():
        (source / file.name).symlink_to(file.resolve())
    options = ["--rate", rate, "--incremental", "--workdir", out / "runs"]
    command = [PCAQS, "run", source, out / "sample.parquet", *options]
    measure(command)
    shutil.copytree(out, saved)
    rows = sum(pq.read_metadata(file).num_rows for file in source.iterdir())
    new = synthetic_table(rows // 100, part=1000).cast(pq.read_schema(next(source.iterdir())))
    pq.write_table(new, source / "z-new.parquet", row_group_size=ROWS_PER_GROUP)

    def restore() -> None:
        shutil.rmtree(out)
        shutil.copytree(saved, out)

    def refresh() -> Cost:
        restore()
        return measure(command)

    peer = [sys.executable, "-m", "benchmarks.speed.peers", "duckdb", source, folder / "d.parquet"]
    jobs = {"DuckDB reservoir": partial(measure, [*peer, rate]), "Gated refresh": refresh}
    costs = side_by_side(jobs, seeds)
    for name, cost in costs.items():
        ratio = cost.seconds / costs["DuckDB reservoir"].seconds
        print(f"{name}: {cost.seconds:.1f} s, {cost.peak_mb:,.0f} MB, ratio {ratio:.2f}")
    restore()
    size, marks = sum(file.stat().st_size for file in source.iterdir()), []
    run = partial(pcaqs_airflow.run, source, out / "sample.parquet", workdir=out / "runs")
    run(rate=rate, incremental=True)  # This one loads the libraries.
    restore()
    start = time.monotonic()
    run(rate=rate, incremental=True, progress=lambda *_: marks or marks.append(_bytes_read()))
    seconds = time.monotonic() - start
    ratio = seconds / costs["DuckDB reservoir"].seconds
    print(f"Gated refresh in a running Python: {seconds:.1f} s, ratio {ratio:.2f}")
    print(f"All bytes read, the workdir's included: {(_bytes_read() - marks[0]) / size:.1%}")
    print(f"New files: {(source / 'z-new.parquet').stat().st_size / size:.1%} of the source")


def year(folder: Path, _: Path | None, rate: float, seeds: int) -> None:
    source, costs = folder / "source", []
    source.mkdir()
    for day in range(366):
        table = synthetic_table(2000 if day else 1_000_000, part=day)
        pq.write_table(table, source / f"{day:03}.parquet")
        start, read = time.process_time(), _bytes_read()
        options = {"rate": rate, "incremental": True, "workdir": folder / "runs"}
        result = pcaqs_airflow.run(
            source, folder / "sample.parquet", accept_drift=day < 8, **options
        )
        costs.append((time.process_time() - start, (_bytes_read() - read) / 1e6))
        if day > 20:  # Only to save disk. A run builds on the one before it.
            shutil.rmtree(sorted((folder / "runs" / result["run"]).parent.glob("2*"))[0])
    for first in (2, 30, 180, 336):
        seconds, megabytes = map(median, zip(*costs[first : first + 30], strict=True))
        print(f"Runs {first} to {first + 29}: {seconds:.2f} CPU s, {megabytes:.0f} MB read")


def _gains(result: dict) -> dict[str, float]:
    facts = json.loads(Path(result["workdir"], result["run"], "validate/manifest.json").read_text())
    metrics = {name: result["metrics"][name]["gain"] for name in ("energy", "mmd", "kl")}
    return metrics | facts["facts"]["query_gains"]


def _bytes_read() -> int:
    return psutil.Process().io_counters().read_chars


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gains, speed, year)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("table", type=Path, nargs="?")
    parser.add_argument("--rate", type=float, default=0.05)
    parser.add_argument("--seeds", type=int, default=3, help="Seeds, or rounds of timing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[arguments.part](Path(scratch), arguments.table, arguments.rate, arguments.seeds)
