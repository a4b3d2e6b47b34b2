"""Time and memory of the whole gated job, beside what it replaces.

    python -m benchmarks.speed SCRATCH [--only headline memory ...]

The tables take about 20 GB in SCRATCH. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.process import PCAQS, Cost, measure, side_by_side
from benchmarks.speed.bench import Bench

_SCANNING_STAGES = ("fit_pca", "assign_strata", "sample")


def headline(bench: Bench) -> None:
    jobs = {
        "pandas and scikit-learn script": partial(bench.peer, "script", "10m"),
        "pandas `sample`": partial(bench.peer, "pandas", "10m"),
        "DuckDB reservoir": partial(bench.peer, "duckdb", "10m"),
        "Arrow scan alone": partial(bench.peer, "scan", "10m"),
        "`pcaqs run --selection random`": partial(bench.cli, "10m", "--selection", "random"),
        "`pcaqs run`": partial(bench.cli, "10m"),
    }
    _compare(jobs, bench.rounds)
    _module("fidelity", bench.table("10m"), bench.out / "sample.parquet")


def memory(bench: Bench) -> None:
    _row("Layout", "Rate", "3 million rows", "30 million rows", "Memory", "Time", heading=True)
    for suffix, rate in (("", 0.05), ("", 0.5), ("-one-group", 0.05)):
        jobs = {size: partial(bench.cli, size + suffix, rate=rate) for size in ("3m", "30m")}
        small, large = side_by_side(jobs, bench.rounds).values()
        growth = (f"{large.peak_mb / small.peak_mb:.2f}x", f"{large.seconds / small.seconds:.1f}x")
        layout = "one file of one row group" if suffix else "files of a million rows"
        _row(layout, rate, _cost(small), _cost(large), *growth)


def workers(bench: Bench) -> None:
    # Through Python, after a small run, so that no stage's time includes loading libraries.
    code = (
        "import sys, tempfile, pcaqs_airflow\n"
        "small, large, out, workers = sys.argv[1:]\n"
        "with tempfile.TemporaryDirectory() as warm_up:\n"
        "    for source, to in ((small, warm_up), (large, out)):\n"
        "        options = dict(workdir=f'{to}/runs', rate=0.05, key='id', workers=workers)\n"
        "        pcaqs_airflow.run(source, f'{to}/sample.parquet', **options)"
    )
    seconds: dict[int, list[dict[str, float]]] = {1: [], 2: []}
    for count in [1, 2] * bench.rounds:
        bench.script(code, bench.table("20k"), bench.table("10m"), bench.fresh().parent, count)
        seconds[count].append(bench.stage_seconds())
    _row("Stage", "One worker", "Two workers", "Speed-up", heading=True)
    for stage in _SCANNING_STAGES:
        one, two = (median(run[stage] for run in seconds[count]) for count in (1, 2))
        _row(stage, f"{one:.2f} s", f"{two:.2f} s", f"{one / two:.2f}x")


def options(bench: Bench) -> None:
    plain = partial(bench.cli, "entities", "--exclude", "customer")
    jobs = {
        "plain": plain,
        "`stratify_by`, two classes": partial(plain, "--stratify-by", "y"),
        "`target`": partial(plain, "--target", "y"),
        "`group_by`, a million entities": partial(bench.cli, "entities", "--group-by", "customer"),
    }
    _compare(jobs, bench.rounds)


def small(bench: Bench) -> None:
    click = partial(bench.script, "import click")
    _compare({"`import click`": click, "`pcaqs --help`": lambda: measure([PCAQS, "--help"])}, 9)

    def cold() -> Cost:
        with tempfile.TemporaryDirectory() as empty:
            return bench.cli("20k", NUMBA_CACHE_DIR=empty)

    jobs = {
        "`import great_expectations`": partial(bench.script, "import great_expectations"),
        "`pcaqs run`, 20,000 rows": partial(bench.cli, "20k"),
        "the same, kernels not yet compiled": cold,
    }
    _compare(jobs, bench.rounds)


def in_memory(bench: Bench) -> None:
    _module("in_memory")


def s3(bench: Bench) -> None:
    _module("s3_reads", bench.table("3m"))


def shapes(bench: Bench) -> None:
    cases = {
        "20,000 rows": ("20k", 0.05),
        "10 million rows": ("10m", 0.05),
        "the same at 0.01%": ("10m", 0.0001),
        "the same at 90%": ("10m", 0.9),
        "100,000 rows of 2,000 columns": ("wide", 0.05),
        "a million rows with 1 KB of text each": ("text", 0.05),
        "3 million rows with a million categories": ("categories", 0.05),
        "a million rows in 5,000 files": ("small-files", 0.05),
    }
    _row("Table", "Arrow scan", "CLI", "DAG", "pandas read and `sample`", heading=True)
    for name, (table, rate) in cases.items():
        scan, cli = bench.peer("scan", table), bench.cli(table, rate=rate)
        _row(name, *map(_cost, (scan, cli, bench.dag(table, rate), bench.python(table, rate))))


def _compare(jobs: Mapping[str, Callable[[], Cost]], rounds: int) -> None:
    """Ratios are to the first job."""
    costs = side_by_side(jobs, rounds)
    first = next(iter(costs.values()))
    _row("Job", "Time and peak memory", "Time ratio", heading=True)
    for name, cost in costs.items():
        _row(name, _cost(cost), f"{cost.seconds / first.seconds:.2f}")


def _module(name: str, *arguments: object) -> None:
    command = [sys.executable, "-m", f"benchmarks.speed.{name}", *map(str, arguments)]
    subprocess.run(command, check=True)


def _cost(cost: Cost) -> str:
    return f"{cost.seconds:.{2 if cost.seconds < 1 else 1}f} s, {cost.peak_mb:,.0f} MB"


def _row(*cells: object, heading: bool = False) -> None:
    line = "| " + " | ".join(map(str, cells)) + " |"
    print(f"\n{line}\n{'|---' * len(cells)}|" if heading else line, flush=True)


if __name__ == "__main__":
    parts = (headline, memory, workers, options, small, in_memory, s3, shapes)
    names = [part.__name__ for part in parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.scratch.resolve(), arguments.rounds)
    bench.cli("20k")  # Compiles the kernels.
    for part in parts:
        if part.__name__ in arguments.only:
            part(bench)
