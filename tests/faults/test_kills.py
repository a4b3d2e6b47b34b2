"""A few of the harness's kills. It forks, so it needs a process in which no thread has run."""

import subprocess
import sys
from pathlib import Path

from tests.faults.targets import TARGETS


def test_every_system_holds_and_a_sink_that_writes_in_place_does_not(postgres_server):
    command = [sys.executable, "-m", "tests.faults", "--kills=9", "--targets", *TARGETS]
    root = Path(__file__).parents[2]
    result = subprocess.run([*command, "not-atomic"], cwd=root, capture_output=True, text=True)
    output = result.stdout + result.stderr
    for name in TARGETS:
        assert f"{name}: held" in result.stdout, output
    assert "not-atomic: BROKEN" in result.stdout, output
    assert "magic bytes" in result.stdout, output
    assert result.returncode == 1
