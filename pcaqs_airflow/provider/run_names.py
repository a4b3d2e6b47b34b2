"""Where a DAG run's files lie in the workdir: `job/run`."""

from __future__ import annotations

import re
from itertools import count

from pcaqs_airflow.runs.folder import MANIFEST, RunFolder, folder_name
from pcaqs_airflow.storage import Location


def job_folder(dag_id: str, job: str, map_index: int | None) -> str:
    mapped = [] if map_index is None or map_index < 0 else [map_index]
    return folder_name(dag_id, job, *mapped)


def name_new_run(workdir: Location, job: str, dag_id: str, run_id: str) -> str:
    """A retry takes its earlier folder again, but a run that was judged is never written over.

    A cleared DAG run keeps its id, and a deleted one's can be used again. Its folder may hold the
    published sample, and the summaries that the new source must be compared with.
    """
    first = f"{job}/{_run_folder(dag_id, run_id)}"
    names = (f"{first}-{number}" if number > 1 else first for number in count(1))
    return next(name for name in names if not _was_judged(RunFolder(workdir, name)))


def belongs_to(name: str, dag_id: str, run_id: str) -> bool:
    return bool(re.fullmatch(rf"[\w-]+/{_run_folder(dag_id, run_id)}(-\d+)?", name))


def _run_folder(dag_id: str, run_id: str) -> str:
    return folder_name(dag_id, run_id, label=run_id)


def _was_judged(run: RunFolder) -> bool:
    return any((run.store(stage).folder / MANIFEST).info() for stage in ("validate", "publish"))
