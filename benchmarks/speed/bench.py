"""A scratch folder with the tables in it, and each way of running a job on them."""

from __future__ import annotations

import json
import shutil
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.process import PCAQS, Cost, measure

_PYTHON_JOB = """
import sys, pandas, pcaqs_airflow
pcaqs_airflow.sample(pandas.read_parquet(sys.argv[1]), float(sys.argv[2]), key="id")
"""
_DAG = """
from airflow.sdk import DAG
from pcaqs_airflow import DownsampleTaskGroup

with DAG("bench"):
    DownsampleTaskGroup(**{options!r})
"""


@dataclass(frozen=True)
class Bench:
    folder: Path
    rounds: int

    def table(self, name: str) -> Path:
        """Made on first use, and kept for the next run."""
        path = self.folder / name
        if not path.exists():
            measure([sys.executable, "-m", "benchmarks.speed.tables", name, f"{path}.partial"])
            Path(f"{path}.partial").rename(path)
        return path

    @property
    def out(self) -> Path:
        return self.folder / "out"

    def cli(self, table: str, *options: object, rate: float = 0.05, **environment: str) -> Cost:
        command = [PCAQS, "run", self.table(table), self.fresh(), "--rate", rate, "--key", "id"]
        return measure([*command, "--workdir", self.out / "runs", *options], **environment)

    def peer(self, name: str, table: str) -> Cost:
        module = "benchmarks.speed.peers"
        return measure([sys.executable, "-m", module, name, self.table(table), self.fresh()])

    def python(self, table: str, rate: float) -> Cost:
        return self.script(_PYTHON_JOB, self.table(table), rate)

    def script(self, code: str, *arguments: object) -> Cost:
        file = self.folder / "script.py"
        file.write_text(code)
        return measure([sys.executable, file, *arguments])

    def dag(self, table: str, rate: float) -> Cost:
        places = {"source": self.table(table), "destination": self.fresh()}
        options = {name: str(place) for name, place in places.items()}
        options["workdir"] = str(self.out / "runs")
        file = Path(self._airflow["AIRFLOW_HOME"], "dags", "bench.py")
        file.write_text(_DAG.format(options={**options, "rate": rate, "key": "id"}))
        return measure([sys.executable, "-m", "airflow", "dags", "test", "bench"], **self._airflow)

    def stage_seconds(self) -> dict[str, float]:
        """Of the last run."""
        manifests = (json.loads(file.read_text()) for file in self.out.rglob("manifest.json"))
        return {manifest["stage"]: manifest["seconds"] for manifest in manifests}

    @cached_property
    def _airflow(self) -> dict[str, str]:
        home = self.folder / "airflow"
        (home / "dags").mkdir(parents=True, exist_ok=True)
        environment = {"AIRFLOW_HOME": str(home), "AIRFLOW__CORE__LOAD_EXAMPLES": "false"}
        measure([sys.executable, "-m", "airflow", "db", "migrate"], **environment)
        return environment

    def fresh(self) -> Path:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()
        return self.out / "sample.parquet"
