"""A private Airflow home for the processes that tests start."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent


def create_home(home):
    """Make the database, and return the environment that selects this home."""
    (home / "dags").mkdir(parents=True)
    shutil.copytree(ROOT / "include", home / "include")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AIRFLOW")} | {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
        "PYTHONPATH": str(ROOT),
    }
    command = [PROGRAMS / "airflow", "db", "migrate"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return environment
