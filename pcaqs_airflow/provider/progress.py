"""Lines in a task's log that show that it is still working."""

from __future__ import annotations

import logging
import threading
import time
from typing import Self

log = logging.getLogger(__name__)


class ProgressLog:
    """Logs the start of each step, and the state of the present one every few seconds.

    A thread writes the later lines, since a query or a commit reports no progress of its own.
    """

    def __init__(self, every_seconds: float = 10) -> None:
        self.every_seconds = every_seconds
        self._label, self._state = "", "Starting"
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name="pcaqs-progress", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    def __call__(self, label: str, done: int = 0, total: int = 0) -> None:
        if label != self._label:
            log.info("%s ...", label)
        self._label = label
        self._state = f"{label}: {100 * done // total}% done" if total else label

    def _repeat(self) -> None:
        started = time.monotonic()
        while not self._stopped.wait(self.every_seconds):
            log.info("%s (%d s into the task)", self._state, time.monotonic() - started)
