"""Runs DAGs with `dag.test()`, in one other process: it changes signals, logging and globals."""

import json
import multiprocessing
import os
import runpy
import textwrap
import traceback
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

HEADER = """
from datetime import date, timedelta
from airflow.sdk import DAG, Asset, AssetAlias, ObjectStoragePath, task, task_group
from pcaqs_airflow import DownsampleTaskGroup
from pcaqs_airflow.operators import *
"""


@dataclass
class Outcome:
    """Tasks go by the last part of their id, with `[index]` if they are mapped."""

    dag_id: str
    state: str
    states: dict
    tries: dict
    xcoms: dict
    rendered: dict
    events: list
    serialized: str
    params: list
    log: str

    def assert_success(self):
        assert self.state == "success", self.log[-8000:]
        return self


class DagRunner:
    def __init__(self, environment):
        self.home = Path(environment["AIRFLOW_HOME"])
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, environment))
        self.process.start()
        other_end.close()

    def close(self):
        self.process.kill()
        self.process.join()

    def run(self, body, dag_id=None, **arguments):
        """`body` goes inside `with DAG(...)`, where a passing fault is retried once."""
        dag_id = dag_id or f"dag_{uuid.uuid4().hex[:8]}"
        retries = "{'retries': 1, 'retry_delay': timedelta(0)}"
        opening = f"with DAG({dag_id!r}, default_args={retries}) as dag:\n"
        code = HEADER + opening + textwrap.indent(textwrap.dedent(body), "    ")
        return self.run_code(code, dag_id, **arguments)

    def run_group(self, options, **arguments):
        return self.run(f"DownsampleTaskGroup('group', **{options!r})", **arguments)

    def run_code(self, code, dag_id, logical_date=None, **arguments):
        """The test's own connections and configuration go along, from its environment."""
        file = self.home / "dags/under_test.py"
        file.write_text(code)
        prefixes = ("AIRFLOW_CONN_", "AIRFLOW__PCAQS__", "AIRFLOW__SECRETS__")
        variables = {k: v for k, v in os.environ.items() if k.startswith(prefixes)}
        self.pipe.send((file, dag_id, variables, {"logical_date": logical_date, **arguments}))
        assert self.pipe.poll(600), "The DAG run did not finish."
        outcome = self.pipe.recv()
        assert isinstance(outcome, Outcome), outcome
        return outcome


def _serve(pipe, environment):
    os.environ.clear()
    os.environ.update(environment)
    with Path(environment["AIRFLOW_HOME"], "runner.log").open("a+") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        from airflow.sdk.execution_time import supervisor

        # Airflow 3.1 builds this anew for each task, which takes far longer than the task.
        supervisor.in_process_api_server = cache(supervisor.in_process_api_server)
        while True:
            file, dag_id, variables, arguments = pipe.recv()
            log.truncate(0)
            try:
                with patch.dict(os.environ, variables):
                    pipe.send(_run(file, dag_id, arguments, Path(log.name)))
            except Exception:
                pipe.send(traceback.format_exc())


def _run(file, dag_id, arguments, log):
    from airflow.models.asset import AssetEvent
    from airflow.models.renderedtifields import RenderedTaskInstanceFields
    from airflow.models.serialized_dag import SerializedDagModel
    from airflow.sdk.definitions._internal.contextmanager import DagContext
    from airflow.utils.session import create_session
    from sqlalchemy import select

    DagContext.current_autoregister_module_name = __name__
    runpy.run_path(str(file))
    dag = next(dag for dag, _ in DagContext.autoregistered_dags if dag.dag_id == dag_id)
    DagContext.autoregistered_dags.clear()
    run = dag.test(**arguments)

    with create_session() as session:
        tasks = {
            ti.task_id.rpartition(".")[2] + (f"[{ti.map_index}]" if ti.map_index >= 0 else ""): ti
            for ti in run.get_task_instances(session=session)
        }
        events = select(AssetEvent).filter_by(source_dag_id=dag_id, source_run_id=run.run_id)
        return Outcome(
            dag_id=dag_id,
            state=str(run.state),
            states={name: ti.state and str(ti.state) for name, ti in tasks.items()},
            tries={name: ti.try_number for name, ti in tasks.items()},
            xcoms={
                name: ti.xcom_pull(ti.task_id, map_indexes=ti.map_index, session=session)
                for name, ti in tasks.items()
            },
            rendered={
                name: RenderedTaskInstanceFields.get_templated_fields(ti, session=session)
                for name, ti in tasks.items()
            },
            events=[
                {"name": event.asset.name, "uri": event.asset.uri, **event.extra}
                for event in session.scalars(events)
            ],
            serialized=json.dumps(SerializedDagModel.get(dag_id, session=session).data),
            params=list(dag.params),
            log=log.read_text(),
        )
