"""Calls into a driver that Ctrl-C, SIGTERM or a task's timeout can stop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import pyarrow as pa

Result = TypeVar("Result")


def stoppable(call: Callable[[], Result], cancel: Callable[[], object]) -> Result:
    """`call()`, cancelled if a signal's handler raises meanwhile.

    It runs on another thread. On the main one, a driver delays the handler or swallows its error.
    """
    with ThreadPoolExecutor(1, "pcaqs-driver") as pool:
        running = pool.submit(call)
        try:
            return running.result()
        finally:
            while not running.done():  # A request that arrives before the query is ignored.
                with suppress(Exception):
                    cancel()
                wait([running], timeout=0.2)


def stoppable_batches(
    reader: Iterable[pa.RecordBatch], cancel: Callable[[], object]
) -> Iterator[pa.RecordBatch]:
    """The batches of `reader`, each fetched by `stoppable`."""
    batches = iter(reader)
    while (batch := stoppable(lambda: next(batches, None), cancel)) is not None:
        yield batch
