"""Sample TPC-H customers, then their orders, then those orders' line items, so that all three join.

The example's tables are Parquet files. In a warehouse, write `postgresql://conn_id@?table=orders`.
"""

import os
import subprocess
import sysconfig
from pathlib import Path

from airflow.sdk import DAG, task

from pcaqs_airflow import DownsampleOperator

HOME = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "pcaqs-examples/tpch").expanduser()
TABLES, SAMPLES = HOME / "tables", HOME / "samples"


@task
def generate_tables() -> None:
    """Stand in for your warehouse, with 7,500 customers and about 300,000 line items."""
    if not (TABLES / "lineitem.parquet").exists():
        program = Path(sysconfig.get_path("scripts"), "tpchgen-cli")
        arguments = ["--scale-factor=0.05", "--tables=customer,orders,lineitem"]
        subprocess.run([program, "parquet", *arguments, f"--output-dir={TABLES}"], check=True)


with DAG(
    "joined_samples",
    schedule="0 6 * * *",
    # A second run could replace the customers while this one still follows them.
    max_active_runs=1,
    default_args={"workdir": str(HOME / "_pcaqs")},
    doc_md=__doc__,
    tags={"pcaqs"},
):
    customers = DownsampleOperator(
        task_id="customers",
        source=TABLES / "customer.parquet",
        destination=SAMPLES / "customer.parquet",
        key="c_custkey",
        rate=0.05,
    )
    orders = DownsampleOperator(
        task_id="orders",
        source=TABLES / "orders.parquet",
        destination=SAMPLES / "orders.parquet",
        follow=SAMPLES / "customer.parquet",
        follow_on={"o_custkey": "c_custkey"},
    )
    line_items = DownsampleOperator(
        task_id="line_items",
        source=TABLES / "lineitem.parquet",
        destination=SAMPLES / "lineitem.parquet",
        follow=SAMPLES / "orders.parquet",
        follow_on={"l_orderkey": "o_orderkey"},
    )
    generate_tables() >> customers >> orders >> line_items
    for job in (customers, orders, line_items):
        job.then_prune(keep=7)
