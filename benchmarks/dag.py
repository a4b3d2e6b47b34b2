"""The same job on the command line, and as a DAG under a real scheduler.

    python -m benchmarks.dag FOLDER [--table 10m] [--rate 0.05] [--rounds 3]

A DAG's time runs from the start of its DAG run to the end, as Airflow records them. It includes
the scheduler's delays and the start of each task's process. LocalExecutor, the API server and a
SQLite database share the machine with the tasks.
"""

from __future__ import annotations

import argparse
import tempfile
from datetime import datetime
from pathlib import Path
from statistics import median

from benchmarks.speed.bench import Bench
from tests.provider.deployment import Deployment, deployed
from tests.provider.home import create_home

_DAGS = """
from airflow.sdk import DAG
from pcaqs_airflow import DownsampleOperator, DownsampleTaskGroup

with DAG("DownsampleOperator"):
    DownsampleOperator(task_id="job", **{options!r})

with DAG("DownsampleTaskGroup"):
    DownsampleTaskGroup(**{options!r})
"""


def dag_seconds(airflow: Deployment, dag_id: str) -> float:
    airflow.unpause(dag_id)
    airflow.trigger(dag_id)
    run = airflow.call("GET", airflow.finished(dag_id, len(airflow.runs(dag_id))))
    if run["state"] != "success":
        raise SystemExit(airflow.task_logs(dag_id))
    start, end = (datetime.fromisoformat(run[name]) for name in ("start_date", "end_date"))
    return (end - start).total_seconds()


def main(bench: Bench, table: str, rate: float) -> None:
    places = {"source": bench.table(table), "destination": bench.fresh()}
    options = {name: str(place) for name, place in places.items()}
    options |= {"workdir": str(bench.out / "runs"), "rate": rate, "key": "id"}
    seconds: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as home:
        environment = create_home(Path(home)) | {"AIRFLOW__OPENLINEAGE__DISABLED": "true"}
        Path(home, "dags/bench.py").write_text(_DAGS.format(options=options))
        with deployed(environment, poll_seconds=2) as airflow:
            bench.cli(table, rate=rate)  # This run compiles the kernels and warms the file cache.
            for _ in range(bench.rounds):
                seconds.setdefault("pcaqs run", []).append(bench.cli(table, rate=rate).seconds)
                for dag_id in ("DownsampleOperator", "DownsampleTaskGroup"):
                    bench.fresh()
                    seconds.setdefault(dag_id, []).append(dag_seconds(airflow, dag_id))

    print("| Run as | Seconds | Over the command line |\n|---|--:|--:|")
    for name, times in seconds.items():
        ratio = median(times) / median(seconds["pcaqs run"])
        print(f"| `{name}` | {median(times):.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="Where the table is made, and kept.")
    parser.add_argument("--table", default="10m")
    parser.add_argument("--rate", type=float, default=0.05)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    main(Bench(given.folder.resolve(), given.rounds), given.table, given.rate)
