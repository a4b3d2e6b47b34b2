"""Ends a task or command that was told to stop, and cannot."""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

GRACE_SECONDS = 10

log = logging.getLogger(__name__)


@contextmanager
def exit_if_stuck_after(signals: Collection[int]) -> Iterator[None]:
    """End the process if the block is still running a while after one of `signals`.

    Python's handlers wait for native code to return, and a database driver may not for hours.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrivals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    left = threading.Event()

    def watch() -> None:
        with arrivals:
            while number := arrivals.recv(1):
                if number[0] in signals and not left.wait(GRACE_SECONDS):
                    log.error("The task timed out or was stopped, but is still busy. Ending it.")
                    os._exit(128 + number[0])

    threading.Thread(target=watch, name="pcaqs-watchdog", daemon=True).start()
    previous = signal.set_wakeup_fd(wakeup.fileno())
    try:
        yield
    finally:
        left.set()
        signal.set_wakeup_fd(previous)
        wakeup.close()
