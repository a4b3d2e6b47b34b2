"""Time a whole process, and note its peak memory."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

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
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - started, status
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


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
