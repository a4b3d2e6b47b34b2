"""DAGs for the tests under a real scheduler."""

import os
from datetime import timedelta

from airflow.sdk import DAG, task_group

from pcaqs_airflow import DownsampleTaskGroup
from pcaqs_airflow.operators import DownsampleOperator, FitPCAOperator

HOME = os.environ["AIRFLOW_HOME"]

with DAG("on_s3"):
    DownsampleTaskGroup(
        "rows",
        source="s3://lake@deployed/source",
        destination="s3://lake@deployed/sample.parquet",
        workdir="s3://lake@deployed/runs",
        rate=0.1,
    )

with DAG("shrinking"):
    DownsampleOperator(
        task_id="rows",
        source=f"{HOME}/shrinking.parquet",
        destination=f"{HOME}/shrinking_sample.parquet",
        workdir=f"{HOME}/runs",
        rate=0.1,
    ).then_prune(keep=0)

with DAG("strict_at_first"):
    DownsampleTaskGroup(
        "rows",
        source=f"{HOME}/strict_at_first.parquet",
        destination=f"{HOME}/strict_sample.parquet",
        workdir=f"{HOME}/runs",
        rate=0.1,
        max_energy=1,
        task_arguments={"validate": {"max_energy": "{{ 1e-12 if ti.try_number == 1 else 1 }}"}},
    )

with DAG("looped"):

    @task_group
    def again():
        DownsampleTaskGroup(
            "rows",
            source=f"{HOME}/looped.parquet",
            destination=f"{HOME}/looped_sample.parquet",
            workdir=f"{HOME}/runs",
            rows="{{ 111 * loop.index }}",
        )

    if hasattr(again, "loop"):
        again.loop(max_iterations=2)

with DAG("endless"):
    FitPCAOperator(
        task_id="fit",
        source=f"duckdb://{HOME}/empty.duckdb",
        query="SELECT max(hash(range)) AS x FROM range(10000000000000)",
        workdir=f"{HOME}/runs",
        workers=1,
        execution_timeout=timedelta(seconds=15),
    )


class CarelessDriver(FitPCAOperator):
    def run_stages(self, job, progress):
        raise ConnectionError("Cannot log in with hunter2!pw or sesame-open")


with DAG("careless"):
    CarelessDriver(
        task_id="fit",
        source="postgresql://reader:{{ 'hunter' ~ 2 }}%21pw@127.0.0.1/shop?table=orders",
        read_options={"password": "sesame-open"},
        workdir=f"{HOME}/runs",
    )
