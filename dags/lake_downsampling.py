"""Every night, keep a 5% sample of a lake's table that can stand in for it.

The example's lake is a local folder. For yours, write `s3://aws_default@bucket/path`.
"""

import os
from pathlib import Path

from airflow.sdk import DAG, task

from pcaqs_airflow import DownsampleTaskGroup
from pcaqs_airflow.demo import write_flights

LAKE = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "pcaqs-examples/lake").expanduser()

with DAG("lake_downsampling", schedule="0 2 * * *", doc_md=__doc__, tags={"pcaqs"}):
    flights = DownsampleTaskGroup(
        group_id="flights",
        source=LAKE / "flights",
        destination=LAKE / "flights_sample.parquet",
        workdir=LAKE / "_pcaqs",
        rate=0.05,
    )
    task(write_flights)(f"{LAKE}/flights/2013.parquet") >> flights
    flights.then_prune(keep=7)
