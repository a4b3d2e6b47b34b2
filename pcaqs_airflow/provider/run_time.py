"""The time by which a DAG run's publication is ordered."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from typing import Any

import pendulum


def default_as_of(dag_run: Any, timetable: Any) -> datetime:
    """The run's logical date, or else its `run_after`.

    With data intervals, a scheduled run's logical date is the start of its interval. So a run that
    is triggered in between is dated no later than the start of the last complete interval, or else
    the next scheduled run would be turned away as a backfill.
    """
    moment = dag_run.logical_date or dag_run.run_after
    if dag_run.run_type in ("scheduled", "backfill"):
        return moment
    with suppress(ImportError):  # Airflow 3.1 has no separate timetables in its SDK.
        from airflow.serialization.encoders import coerce_to_core_timetable

        timetable = coerce_to_core_timetable(timetable)
    with suppress(NotImplementedError):
        last = timetable.infer_manual_data_interval(run_after=pendulum.instance(dag_run.run_after))
        if last and last.start < last.end:
            return min(moment, last.start)
    return moment
