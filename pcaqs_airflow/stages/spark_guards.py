"""What would fail late on a cluster, or crawl through its driver, is refused early."""

from __future__ import annotations

from pcaqs_airflow.engines.spark_limit import check_driver_can_take
from pcaqs_airflow.stages.job import Job


def check_executors_see_workdir(job: Job) -> None:
    """Otherwise this would show only after the first read of the whole source."""
    if job.settings.engine == "spark" and job.run.location.is_local:
        list(job.engine.map(str, [[job.run.location]], "Finding the workdir"))


def check_fits_one_file(job: Job, rows: float, columns: int) -> None:
    remedy = "Publish to a Delta or Iceberg table, or take fewer rows."
    check_driver_can_take(job.settings, rows, columns, "Writing the sample as one file", remedy)
