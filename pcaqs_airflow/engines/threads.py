"""One machine's cores. Arrow, BLAS and the kernels all release the GIL."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from threading import Event

from threadpoolctl import ThreadpoolController

from pcaqs_airflow.engines.base import Item, Progress, Result, Shard

_CPU_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def available_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs that this process may use, within a container's limit."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _CPU_QUOTA_FILES:
        with suppress(OSError, ValueError):  # No such file, or a quota of "max".
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                return min(cpus, math.ceil(quota / period))
    return cpus


def single_threaded_blas() -> AbstractContextManager[object]:
    """Hold BLAS to one thread, so that results never depend on the core count."""
    return _blas().limit(limits=1)


@cache
def _blas() -> ThreadpoolController:
    import numpy  # noqa: F401 (the controller sees only loaded libraries)

    return ThreadpoolController().select(user_api="blas")


class ThreadEngine:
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
