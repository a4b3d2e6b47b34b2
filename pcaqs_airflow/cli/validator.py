"""A second process for the validate stage, which imports Great Expectations during the scans.

That import takes seconds and holds the GIL, so on a thread it would stall the workers.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from threading import RLock, Thread
from typing import TYPE_CHECKING, Any

from pcaqs_airflow.cli.interpreter import release_memory, tune
from pcaqs_airflow.cli.terminal import log_to_standard_error
from pcaqs_airflow.config import Settings
from pcaqs_airflow.provider.connections import AirflowConnections

if TYPE_CHECKING:
    from pcaqs_airflow.pipeline import Job, StageRunner


@contextmanager
def early_validator(quiet: bool) -> Iterator[StageRunner]:
    """Yield a `run_stage` that hands the validate stage to the second process."""

    def run(job: Job, stage: str) -> dict[str, Any]:
        from pcaqs_airflow.pipeline import run_stage

        release_memory()
        if stage == "validate":
            with suppress(BrokenExecutor):  # If the second process died, the stage runs here.
                return pool.submit(_validate, job.settings, job.run.name, quiet).result()
        return run_stage(job, stage)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start) as pool:
        pool.submit(_import_gate)
        try:
            yield run
        finally:
            for child in multiprocessing.active_children():  # An orderly exit takes a second.
                child.kill()


def _start() -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    tune()
    os.dup2(2, 1)  # Libraries log to standard output, which is kept for the result.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The first process reports the interruption.
    Thread(target=exit_with_parent, daemon=True).start()


def _import_gate() -> None:
    from tqdm import tqdm

    # GX's progress bars would make a system semaphore, which a killed process leaves behind.
    tqdm.set_lock(RLock())
    for module in ("pipeline.validate", "gate.gx.checkpoint", "gate.report.page"):
        import_module(f"pcaqs_airflow.{module}")
    import_module("pcaqs_airflow.core.scaling").warm_up()


def _validate(settings: Settings, run_name: str, quiet: bool) -> dict[str, Any]:
    from pcaqs_airflow.pipeline import Job, run_stage

    with log_to_standard_error(quiet):
        return run_stage(Job.of(settings, run_name, AirflowConnections()), "validate")
