"""Every night, sample one month of a warehouse table into another table.

The example's warehouse is a DuckDB file. For yours, write `postgresql://conn_id@?table=name`.
"""

import os
from pathlib import Path

from airflow.sdk import DAG, task

from pcaqs_airflow import DownsampleTaskGroup
from pcaqs_airflow.demo import write_flights

HOME = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "pcaqs-examples/warehouse").expanduser()
DATABASE = HOME / "warehouse.duckdb"


@task
def load_flights() -> None:
    import duckdb

    file = write_flights(HOME / "flights.parquet")
    with duckdb.connect(DATABASE) as warehouse:
        warehouse.execute("CREATE TABLE IF NOT EXISTS flights AS FROM read_parquet(?)", [file])


with DAG("warehouse_downsampling", schedule="0 3 * * *", doc_md=__doc__, tags={"pcaqs"}):
    flights = DownsampleTaskGroup(
        group_id="flights",
        source=f"duckdb://{DATABASE}?table=flights",
        destination=f"duckdb://{DATABASE}?table=flights_sample",
        workdir=HOME / "_pcaqs",
        # A manual run has no logical date, and a cron's data interval has no width.
        where="month = CAST(:month AS INTEGER)",
        params={"month": "{{ (dag_run.logical_date or dag_run.run_after).month }}"},
        rows=2000,
    )
    load_flights() >> flights
    flights.then_prune(keep=7)
