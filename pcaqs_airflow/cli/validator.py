"""A second process for the validate stage, which imports Great Expectations during the scans.

That import takes seconds and holds the GIL, so on a thread it would stall the workers.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, NoReturn

from pcaqs_airflow.cli.interpreter import release_memory, tune
from pcaqs_airflow.cli.terminal import log_to_standard_error
from pcaqs_airflow.provider.connections import AirflowConnections

if TYPE_CHECKING:
    from pcaqs_airflow.stages import Job


@contextmanager
def early_validator(quiet: bool) -> Iterator[Callable[[Job], bool]]:
    """Yield a function that validates a job, and says whether its sample passed.

    If it did not, for whatever reason, the caller runs the stage itself and so gets the error.
    """
    command = [sys.executable, "-P", "-c", f"import {__name__} as validator; validator.serve()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.__stderr__) as child:

        def passes(job: Job) -> bool:
            request = {**job.reference, "destination": job.settings.destination, "quiet": quiet}
            release_memory()
            with suppress(BrokenPipeError):
                os.write(child.stdin.fileno(), f"{json.dumps(request)}\n".encode())  # type: ignore[union-attr]
            return child.wait() == 0

        try:
            yield passes
        finally:
            child.kill()


def serve() -> NoReturn:
    """The second process. It says nothing of a failure, and skips the interpreter's slow exit."""
    tune()
    requests: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(1)  # The first process is gone.

    try:
        Thread(target=listen, daemon=True).start()
        _validate_on_request(requests)
        os._exit(0)
    finally:
        os._exit(1)


def _validate_on_request(requests: SimpleQueue[str]) -> None:
    # Great Expectations imports PySpark if it can, for a back end that the gate never uses.
    sys.modules["pyspark"] = None  # type: ignore[assignment]
    import_module("pcaqs_airflow.stages.validate")
    from pcaqs_airflow.core.scaling import warm_up
    from pcaqs_airflow.stages import Job, run_stage

    import_module("pcaqs_airflow.gate.page")
    warm_up()
    options = json.loads(requests.get())
    with log_to_standard_error(options.pop("quiet")):
        job = Job.open(options, options.pop("run"), AirflowConnections(), after="sample")
        run_stage(job, "validate")
