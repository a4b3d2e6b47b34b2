"""Run the lake DAG through real Airflow, in a private home, and print what it published."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from pcaqs_airflow.cli.text import describe_run
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.runs.history import list_runs
from pcaqs_airflow.storage import locate

DAGS = Path(__file__).resolve().parents[1] / "dags"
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
    workdir = locate(str(home / "pcaqs-examples/lake/_pcaqs"), AirflowConnections())
    print(f"\n{describe_run(list_runs(workdir)[0].facts)}\nAirflow's log: {log}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
