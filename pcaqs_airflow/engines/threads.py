"""One machine's cores. Arrow, BLAS and the kernels all release the GIL."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from threading import Event

from threadpoolctl import ThreadpoolController

from pcaqs_airflow.engines.base import Item, Progress, Result, Shard


@cache
def available_cpus() -> int:
    """The CPUs that this process may use, within a container's limit."""
    from joblib import cpu_count

    return int(cpu_count())


def single_threaded_blas() -> AbstractContextManager[object]:
    """Hold BLAS to one thread, so that results never depend on the core count."""
    return _blas().limit(limits=1)


@cache
def _blas() -> ThreadpoolController:
    import numpy  # noqa: F401 (the controller sees only loaded libraries)

    return ThreadpoolController().select(user_api="blas")


class ThreadEngine:
    """Runs work on the threads of this process."""

    def __init__(self, workers: int | None = None, progress: Progress | None = None) -> None:
        self.workers = workers or available_cpus()
        self.progress = progress

    def map(
        self, function: Callable[[Item], Result], shards: Sequence[Shard[Item]], label: str
    ) -> Iterator[Result]:
        total = sum(map(len, shards))
        with single_threaded_blas():
            for done, result in enumerate(self._results(function, shards), start=1):
                if self.progress:
                    self.progress(label, done, total)
                yield result

    def _results(
        self, function: Callable[[Item], Result], shards: Sequence[Shard[Item]]
    ) -> Iterator[Result]:
        def work(items: Iterator[Item], turn: Event | None, read: Event) -> Result:
            # Reads in a shard take turns, but work on them overlaps, so that one giant
            # row group still uses every core.
            try:
                if turn:
                    turn.wait()
                item = next(items)
            finally:
                read.set()
            return function(item)

        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="pcaqs")
        pending: deque[Future[Result]] = deque()
        try:
            for shard in shards:
                items, turn = iter(shard), None
                for _ in range(len(shard)):
                    read = Event()
                    pending.append(pool.submit(work, items, turn, read))
                    turn = read
                    if len(pending) > self.workers + 1:
                        yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
