"""Run the lake DAG through real Airflow, in a private home, and print what it published."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from pcaqs_airflow.cli.text import describe_run
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.runs.history import list_runs
from pcaqs_airflow.storage import locate

DAGS = Path(__file__).resolve().parents[1] / "dags"
CARRIERS, RANDOM_SAMPLES = 10, 100
STEPS = {
    "Setting up Airflow": ["db", "migrate"],
    "Running dags/lake_downsampling.py on 336,776 flights": ["dags", "test", "lake_downsampling"],
}


def main(home: Path) -> None:
    # The user's own Airflow settings could point the demo at their real database.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AIRFLOW")} | {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(DAGS),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
        "OPENLINEAGE_DISABLED": "true",
    }
    home.mkdir(parents=True, exist_ok=True)
    log = home / "demo.log"
    with log.open("w") as output:
        for step, arguments in STEPS.items():
            print(f"{step} ...", flush=True)
            command = [str(Path(sys.executable).with_name("airflow")), *arguments]
            if subprocess.call(command, env=environment, stdout=output, stderr=output):
                last_lines = "\n".join(log.read_text().splitlines()[-40:])
                sys.exit(f"{last_lines}\n\nThe demo failed. Airflow's whole log is in {log}")
    lake = home / "pcaqs-examples/lake"
    facts = list_runs(locate(str(lake / "_pcaqs"), AirflowConnections()))[0].facts
    source, sample = (
        pd.read_parquet(lake / name) for name in ("flights", "flights_sample.parquet")
    )
    print(f"\n{describe_run(facts)}\nAirflow's log: {log}\n\n{describe_delays(source, sample)}")


def describe_delays(source: pd.DataFrame, sample: pd.DataFrame) -> str:
    """One query's answer from the whole table and the sample, and what random samples answer."""
    source = source[["carrier", "arr_delay"]]
    carriers = source.carrier.value_counts().index[:CARRIERS]

    def averages(flights: pd.DataFrame) -> pd.Series:
        return flights.groupby("carrier").arr_delay.mean().reindex(carriers)

    true, ours, rng = averages(source), averages(sample), stream(0, "demo")
    randoms = (source.sample(len(sample), random_state=rng) for _ in range(RANDOM_SAMPLES))
    random_errors = sum((averages(each) - true).abs() for each in randoms) / RANDOM_SAMPLES
    errors = (ours - true).abs()
    columns = {"all flights": true, "sample": ours, "its error": errors, "random's": random_errors}
    return (
        f"Average arrival delay in minutes, for the {len(carriers)} largest carriers:\n"
        f"{pd.DataFrame(columns).to_string(float_format='{:.2f}'.format, index_names=False)}\n"
        f"The sample is off by {errors.mean():.2f} minutes on average. {RANDOM_SAMPLES} random "
        f"samples of the same size are off by {random_errors.mean():.2f}."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
