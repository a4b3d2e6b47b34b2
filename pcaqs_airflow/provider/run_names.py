"""Where a DAG run's files lie in the workdir: `job/run`."""

from __future__ import annotations

import re
from itertools import count
from typing import Any

from pcaqs_airflow.runs.folder import MANIFEST, RunFolder, folder_name
from pcaqs_airflow.runs.identity import named_job
from pcaqs_airflow.storage import Location


def job_folder(task_instance: Any, job_id: str) -> str:
    """The folder of the group or task `job_id` in this DAG, when it has no `job` option."""
    index = task_instance.map_index
    mapped = [] if index is None or index < 0 else [index]
    return folder_name(task_instance.dag_id, job_id, *mapped)


def name_new_run(workdir: Location, task_instance: Any, job_id: str, job: str | None) -> str:
    """A retry takes its earlier folder again, but a run that was judged is never written over.

    A cleared DAG run keeps its id, and a deleted one's id can be used again. Its folder may hold
    the published sample, and the summaries that the new source must be compared with.
    """
    own = job_folder(task_instance, job_id)
    run = _run_folder(task_instance.dag_id, task_instance.run_id)
    # Several tasks of one DAG run can name the same job, such as one for each partition.
    first = f"{named_job(job)}/{run}-{own.rpartition('-')[2]}" if job else f"{own}/{run}"
    names = (f"{first}-{number}" if number > 1 else first for number in count(1))
    return next(name for name in names if not _was_judged(RunFolder(workdir, name)))


def belongs_to(name: str, dag_id: str, run_id: str) -> bool:
    """Whether `name_new_run` can have given this name to a run of that DAG run."""
    return bool(re.fullmatch(rf"[\w-]+/{_run_folder(dag_id, run_id)}(-[0-9a-f]+)*", name))


def _run_folder(dag_id: str, run_id: str) -> str:
    return folder_name(dag_id, run_id, label=run_id)


def _was_judged(run: RunFolder) -> bool:
    return any((run.store(stage).folder / MANIFEST).info() for stage in ("validate", "publish"))
