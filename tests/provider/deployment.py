"""A real scheduler, DAG processor and API server on loopback, driven through the REST API."""

import json
import secrets
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil

from tests.provider.home import PROGRAMS
from tests.servers import free_port

PATIENCE_SECONDS = 600
PASSWORD = "dummy-login"
# Without --skip-serve-logs, the scheduler listens on every interface.
SERVICES = (["api-server", "--workers", "1"], ["scheduler", "--skip-serve-logs"], ["dag-processor"])


@contextmanager
def deployed(environment, poll_seconds=0.5):
    home, port = Path(environment["AIRFLOW_HOME"]), free_port()
    url = f"http://127.0.0.1:{port}"
    (home / "logins.json").write_text(json.dumps(dict.fromkeys(["admin", "outsider"], PASSWORD)))
    transport = {"type": "file", "log_file_path": str(home / "lineage.jsonl"), "append": True}
    settings = {
        "API__HOST": "127.0.0.1",
        "API__PORT": port,
        "API__BASE_URL": url,
        "API_AUTH__JWT_SECRET": secrets.token_hex(64),
        "CORE__AUTH_MANAGER": "tests.provider.auth.AuthManagerByDag",
        "CORE__DAGBAG_IMPORT_TIMEOUT": PATIENCE_SECONDS,
        "CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
        "CORE__EXECUTOR": "LocalExecutor",
        "CORE__PARALLELISM": 2,
        "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": home / "logins.json",
        "CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,outsider:viewer",
        "DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": PATIENCE_SECONDS,
        "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 3600,
        "OPENLINEAGE__EXECUTION_TIMEOUT": 120,
        "OPENLINEAGE__TRANSPORT": json.dumps(transport),
        "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": 0.5,
        "WORKERS__EXECUTION_API_TIMEOUT": 60,
    }
    environment = environment | {f"AIRFLOW__{name}": str(v) for name, v in settings.items()}
    processes = []
    try:
        for service in SERVICES:
            with (home / f"{service[0]}.log").open("w") as log:
                command = [PROGRAMS / "airflow", *service]
                processes.append(psutil.Popen(command, env=environment, stdout=log, stderr=log))
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            yield Deployment(home, client, processes, poll_seconds)
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


class Deployment:
    def __init__(self, home, client, processes, poll_seconds):
        self.poll_seconds = poll_seconds
        self.home, self.client, self.processes = home, client, processes
        self.url = str(client.base_url).rstrip("/")
        self.admin = self.wait_for("the API server", lambda: self.log_in("admin"))

    def wait_for(self, what, probe):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            assert all(each.poll() is None for each in self.processes), (
                f"See the logs in {self.home}"
            )
            with suppress(httpx.TransportError):
                if found := probe():
                    return found
            time.sleep(self.poll_seconds)
        raise AssertionError(f"Gave up waiting for {what}. See the logs in {self.home}")

    def log_in(self, user):
        answer = self.client.post("/auth/token", json={"username": user, "password": PASSWORD})
        self.client.cookies.clear()
        return {"Authorization": f"Bearer {answer.raise_for_status().json()['access_token']}"}

    def call(self, method, path, **body):
        answer = self.client.request(
            method, f"/api/v2{path}", headers=self.admin, json=body or None
        )
        assert answer.is_success, answer.text
        return answer.json()

    def wait_until_parsed(self, dag_id):
        def is_parsed():
            return any(dag["dag_id"] == dag_id for dag in self.call("GET", "/dags")["dags"])

        self.wait_for(f"{dag_id} to be parsed", is_parsed)

    def unpause(self, dag_id):
        self.wait_until_parsed(dag_id)
        self.call("PATCH", f"/dags/{dag_id}", is_paused=False)

    def runs(self, dag_id):
        """Each run's path in the API, oldest first."""
        listed = self.call("GET", f"/dags/{dag_id}/dagRuns?order_by=id")["dag_runs"]
        return [f"/dags/{dag_id}/dagRuns/{quote(run['dag_run_id'])}" for run in listed]

    def trigger(self, dag_id, **fields):
        self.call("POST", f"/dags/{dag_id}/dagRuns", **{"logical_date": None, **fields})
        return self.runs(dag_id)[-1]

    def clear(self, run, task_id, **fields):
        found = self.call("GET", run)
        fields |= {"dag_run_id": found["dag_run_id"], "task_ids": [task_id], "only_failed": False}
        self.call("POST", f"/dags/{found['dag_id']}/clearTaskInstances", dry_run=False, **fields)

    def finished(self, dag_id, number):
        """Wait for the DAG's run of this number, from 1, and return its path."""
        (run,) = self.wait_for(f"a run of {dag_id}", lambda: self.runs(dag_id)[number - 1 : number])
        self.wait_for(run, lambda: self.call("GET", run)["state"] in ("success", "failed"))
        return run

    def tasks(self, run, field="state"):
        listed = self.call("GET", f"{run}/taskInstances")["task_instances"]
        return {task["task_id"].rpartition(".")[2]: task[field] for task in listed}

    def task_logs(self, dag_id):
        return "".join(f.read_text() for f in self.home.glob(f"logs/dag_id={dag_id}/**/*.log"))

    def lineage(self):
        return [json.loads(line) for line in (self.home / "lineage.jsonl").read_text().splitlines()]
