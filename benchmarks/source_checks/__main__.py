"""Count the source checks' false alarms and misses on real series.

    python -m benchmarks.source_checks --data FOLDER [--layout files] [--evidently PYTHON]

FOLDER has tables/nyc_green_taxi_2025_11.parquet and raw/AirQualityUCI.csv. The first run sees nine
batches, and each refresh adds one. The table keeps its last 100 batches, so the newest is 1% to 10%
of it. A refused honest refresh is accepted, as its owner would do. Every fault is planted at eight
refreshes of each series, the first among them. No option is set. Evidently 0.7 needs pandas 2.

The layouts are `files` (one for each batch), `rewritten` (one file or database table), `pushdown`
(no full read), and `run`, which is `files` through `pcaqs_airflow.run` and is much slower.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import pcaqs_airflow
from benchmarks.source_checks.faults import FAULTS, Planter
from benchmarks.source_checks.replay import check
from benchmarks.source_checks.series import SERIES, Series
from pcaqs_airflow.errors import GateRefusedError
from pcaqs_airflow.gate.source_checks.options import CheckOptions

FIRST_BATCHES, KEPT_BATCHES, PLANTINGS = 9, 100, 8
REFERENCE_BATCHES = 7
HONEST, OURS, THEIRS = "honest", "ours, on Evidently's cases", "Evidently"


@dataclass(frozen=True)
class Case:
    """One refresh. `files` ends with the new batch."""

    number: int
    fault: str
    detail: str
    files: dict[str, pa.Table]


def cases(series: Series, most: int | None, seed: int) -> Iterator[Case]:
    """The first run, and then for each refresh its faulty versions before the honest one."""
    schema = pa.Schema.from_pandas(pd.concat(series.batches), preserve_index=False)
    # Whole numbers are stored as floats, so that a fault never changes a column's type.
    fields = [
        f.with_type(pa.float64())
        if pa.types.is_integer(f.type) and f.name not in series.keys
        else f
        for f in schema
    ]

    def arrow(batch: pd.DataFrame) -> pa.Table:
        return pa.Table.from_pandas(batch, preserve_index=False).cast(pa.schema(fields))

    tables = list(map(arrow, series.batches[:most]))
    planted_at = np.linspace(FIRST_BATCHES, len(tables) - 1, PLANTINGS).astype(int)
    for number in range(FIRST_BATCHES - 1, len(tables)):
        first = max(number + 1 - KEPT_BATCHES, 0)
        earlier = {f"{n:04}": tables[n] for n in range(first, number)}
        for index, fault in enumerate(FAULTS if number in planted_at else []):
            planter = Planter(series, first, number, np.random.default_rng([seed, number, index]))
            if planted := getattr(planter, fault)():
                kept = {name: t for name, t in earlier.items() if int(name) not in planted.dropped}
                files = {**kept, f"{number:04}-{fault}": arrow(planted.batch)}
                yield Case(number, fault, planted.detail, files)
        yield Case(number, HONEST, "", {**earlier, f"{number:04}": tables[number]})


class InMemory:
    def __init__(self, layout: str) -> None:
        self.layout, self.history = layout, None

    def reasons(self, case: Case) -> list[str]:
        files = case.files
        if self.layout != "files":
            files = {uuid.uuid4().hex: pa.concat_tables(files.values())}
        options = CheckOptions(time=float(case.number))
        drift, history = check(files, self.history, options, self.layout != "pushdown")
        if case.fault == HONEST:
            self.history = history
        return drift.problems if drift else []


class ThroughRun:
    def __init__(self, folder: Path) -> None:
        self.folder, self.source = folder, folder / "source"
        self.source.mkdir(parents=True)
        (folder / "job").mkdir()

    def reasons(self, case: Case) -> list[str]:
        # Files are moved aside and back, so that they keep their versions.
        for file in self.source.iterdir():
            if file.stem not in case.files:
                file.rename(self.folder / file.name)
        for name, table in case.files.items():
            file, aside = (f / f"{name}.parquet" for f in (self.source, self.folder))
            if not file.exists():
                aside.rename(file) if aside.exists() else pq.write_table(table, file)
        if case.fault == HONEST:
            return self._run(case, accept_drift=True)["accepted"]
        shutil.copytree(self.folder / "job", self.folder / "saved")
        try:
            return self._run(case) and []
        except GateRefusedError as refusal:
            return [str(refusal)] if "accept_drift" in str(refusal) else []
        finally:
            shutil.rmtree(self.folder / "job")
            (self.folder / "saved").rename(self.folder / "job")

    def _run(self, case: Case, accept_drift: bool = False) -> dict:
        return pcaqs_airflow.run(
            source=str(self.source),
            destination=str(self.folder / "job/sample.parquet"),
            workdir=str(self.folder / "job/runs"),
            rate=0.1,
            selection="random",
            as_of=datetime(2020, 1, 1, tzinfo=UTC) + timedelta(days=case.number),
            accept_drift=accept_drift,
        )


class Evidently:
    """It is given the new batch, and the seven before it as its reference."""

    def __init__(self, python: str, folder: Path) -> None:
        script = Path(__file__).with_name("score_evidently.py")
        self.paths = [folder / "reference.parquet", folder / "current.parquet"]
        self.process = subprocess.Popen(
            [python, "-P", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def reasons(self, case: Case) -> list[str]:
        *earlier, batch = case.files.values()
        pq.write_table(pa.concat_tables(earlier[-REFERENCE_BATCHES:]), self.paths[0])
        pq.write_table(batch, self.paths[1])
        print(*self.paths, sep="\t", file=self.process.stdin, flush=True)
        return ["drift"] * int(self.process.stdout.readline())


class Scores:
    def __init__(self) -> None:
        self.tried, self.wrong = Counter(), Counter()

    def add(self, case: Case, reasons: list[str], *groups: str) -> None:
        is_honest = case.fault == HONEST
        for group in groups:
            self.tried[group, is_honest] += 1
            self.wrong[group, is_honest] += bool(reasons) == is_honest

    def row(self, group: str) -> str:
        keys = [(group, True), (group, False)]
        cells = [
            f"{self.wrong[key]} of {self.tried[key]}" if self.tried[key] else "" for key in keys
        ]
        return f"| {group} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument(
        "--layout", choices=["files", "rewritten", "pushdown", "run"], default="files"
    )
    parser.add_argument("--evidently", metavar="PYTHON", help="A Python that has Evidently.")
    parser.add_argument("--every", type=int, default=1, help="Give Evidently every nth case.")
    parser.add_argument("--series", nargs="+", choices=SERIES, default=list(SERIES))
    parser.add_argument("--batches", type=int, help="Stop each series after this many.")
    parser.add_argument("--seed", type=int, default=0, help="Chooses the columns to break.")
    arguments = parser.parse_args()
    scores = Scores()
    with tempfile.TemporaryDirectory() as folder:
        evidently = arguments.evidently and Evidently(arguments.evidently, Path(folder))
        for name in arguments.series:
            series, layout = SERIES[name](arguments.data), arguments.layout
            ours = ThroughRun(Path(folder, name)) if layout == "run" else InMemory(layout)
            for index, case in enumerate(cases(series, arguments.batches, arguments.seed)):
                reasons = ours.reasons(case)
                if case.number < FIRST_BATCHES:
                    continue
                scores.add(case, reasons, name, "all", case.fault)
                if bool(reasons) == (case.fault == HONEST):
                    what = reasons[0] if reasons else f"missed {case.fault} {case.detail}"
                    print(f"{name}, {series.names[case.number]}: {what}", flush=True)
                if evidently and index % arguments.every == 0:
                    scores.add(case, reasons, OURS)
                    scores.add(case, evidently.reasons(case), THEIRS)
            print(scores.row(name), *map(scores.row, [OURS, THEIRS] if evidently else []), sep="\n")
    print("\n| | Honest refreshes refused | Faults missed |\n|---|--:|--:|")
    for name in [*arguments.series, "all", *FAULTS, *([OURS, THEIRS] if evidently else [])]:
        print(scores.row(name))


if __name__ == "__main__":
    main()
