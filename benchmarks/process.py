"""Time a whole process, and note its peak memory."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from threading import Thread

import psutil

PCAQS = str(Path(sys.executable).with_name("pcaqs"))


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float


def measure(command: Sequence[object], **environment: str) -> Cost:
    """A child starts with its parent's peak, so callers keep large data out of this process."""
    with tempfile.TemporaryFile("w+") as log:
        started = time.monotonic()
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env={**os.environ, **environment}
        )
        peaks: list[int] = []
        Thread(target=_watch_memory, args=(process.pid, peaks), daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - started, status
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    peak = max([usage.ru_maxrss * 1024, *peaks])
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak / 1e6)


def _watch_memory(pid: int, totals: list[int]) -> None:
    """Note the resident memory of a process and its children together, until it ends."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running():
            with suppress(psutil.NoSuchProcess):
                family = [parent, *parent.children(recursive=True)]
                totals.append(sum(member.memory_info().rss for member in family))
            time.sleep(0.1)


def side_by_side(jobs: Mapping[str, Callable[[], Cost]], rounds: int) -> dict[str, Cost]:
    """Run the jobs in turn, `rounds` times, and give each one's median time and highest peak."""
    costs = [{name: job() for name, job in jobs.items()} for _ in range(rounds)]
    return {
        name: Cost(
            median(cost[name].seconds for cost in costs),
            median(cost[name].cpu_seconds for cost in costs),
            max(cost[name].peak_mb for cost in costs),
        )
        for name in jobs
    }
