"""A second process for the validate stage, which imports Great Expectations during the scans.

That import takes seconds and holds the GIL, so on a thread it would stall the workers.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib import import_module
from threading import Thread
from typing import TYPE_CHECKING, Any, NoReturn

from pcaqs_airflow.cli.interpreter import release_memory, tune
from pcaqs_airflow.cli.lean_import import lean_imports
from pcaqs_airflow.cli.terminal import log_to_standard_error
from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.provider.connections import AirflowConnections

if TYPE_CHECKING:
    from pcaqs_airflow.pipeline import Job, StageRunner

Request = tuple[Settings, str, bool]
"""The job's settings, the run's name, and whether to be quiet."""


@contextmanager
def early_validator(quiet: bool) -> Iterator[StageRunner]:
    """Yield a `run_stage` that hands the validate stage to the second process."""
    command = [sys.executable, "-P", "-c", f"import {__name__} as validator; validator.serve()"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe) as child:

        def run(job: Job, stage: str) -> dict[str, Any]:
            from pcaqs_airflow.pipeline import run_stage

            outcome = ask((job.settings, job.run.name, quiet)) if stage == "validate" else None
            if isinstance(outcome, PcaqsError):
                raise outcome
            # After a crash over there, the stage runs here, where its error can be shown.
            return outcome or run_stage(job, stage)

        def ask(request: Request) -> dict[str, Any] | PcaqsError | None:
            assert child.stdin and child.stdout
            release_memory()
            with suppress(BrokenPipeError):
                child.stdin.write(pickle.dumps(request))
            answer = child.stdout.read()
            return pickle.loads(answer) if child.wait() == 0 else None

        try:
            yield run
        finally:
            child.kill()


def serve() -> NoReturn:
    """The second process. It skips the interpreter's slow exit."""
    tune()
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries log to standard output.
    request: Future[Request] = Future()

    def listen() -> None:
        try:
            request.set_result(pickle.load(sys.stdin.buffer))
            sys.stdin.buffer.read()
        finally:
            os._exit(1)  # The first process is gone.

    try:
        Thread(target=listen, daemon=True).start()
        _get_ready()
        with answer:
            pickle.dump(_validate(*request.result()), answer)
        os._exit(0)
    finally:
        os._exit(1)


def _get_ready() -> None:
    with lean_imports():
        import_module("pcaqs_airflow.pipeline.validate")
    import_module("pcaqs_airflow.gate.report.page")
    import_module("pcaqs_airflow.core.scaling").warm_up()


def _validate(settings: Settings, run_name: str, quiet: bool) -> dict[str, Any] | PcaqsError:
    from pcaqs_airflow.pipeline import Job, run_stage

    try:
        with log_to_standard_error(quiet):
            return run_stage(Job.of(settings, run_name, AirflowConnections()), "validate")
    except PcaqsError as error:
        return error
