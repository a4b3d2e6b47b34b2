"""Kill runs at random moments, and check what a reader, a retry and a rerun then find."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count, pairwise
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.config import STAGES, Settings
from pcaqs_airflow.pipeline import Job, publish, run_job, run_stage
from pcaqs_airflow.runs.prune import prune
from pcaqs_airflow.storage import locate
from tests.faults.children import child, in_child
from tests.faults.targets import Target
from tests.samples import mixed_table

SEEDS = (0, 1)
_NEW_TABLE_SHARE = 0.25
_DONE = "done"


def write_source(target):
    table = mixed_table(600).select(["id", "x", "delay", "colour"])
    for part in range(2):
        buffer = pa.BufferOutputStream()
        pq.write_table(table.slice(300 * part, 300), buffer)
        file = locate(f"{target.root}/source/{part}.parquet", target.connections)
        file.write_bytes(buffer.getvalue().to_pybytes())


def options_for(target, name, seed):
    return {
        "source": f"{target.root}/source",
        "destination": target.destination(name),
        "workdir": f"{target.root}/work",
        "rate": 0.1,
        "seed": seed,
        "workers": 2,
    }


def rows_in(target, name):
    table = target.read(name)
    return None if table is None else table.sort_by("id").to_pydict()


def undisturbed_rows(target):
    """The rows that each seed gives."""
    write_source(target)
    rows = {}
    for seed in SEEDS:
        settings = Settings.parse(options_for(target, "undisturbed", seed))
        run_job(Job.standalone(settings, target.connections))
        rows[seed] = rows_in(target, "undisturbed")
    assert rows[0] != rows[1]
    return rows


@dataclass
class Campaign:
    """Runs take turns with two seeds, so that the old and the new sample always differ.

    Attributes:
        held: The seed of the sample that `table` holds, if it exists yet.
        seconds: How long each stage took when it last ran to its end.
    """

    target: Target
    expected: dict
    random: Random
    table: str = "t0"
    held: int | None = None
    seconds: dict = field(default_factory=dict)
    tally: Counter = field(default_factory=Counter)

    def run(self, kills):
        in_child(self.target.prepare)
        in_child(write_source, self.target)
        source = in_child(self._source_state)
        for trial in count():
            if trial and self.random.random() < _NEW_TABLE_SHARE:
                self.table, self.held = f"t{trial}", None
            stages = self.target.stages
            self._trial(trial, stages[self.tally["kills"] % len(stages)] if trial else None)
            if self.tally["kills"] == kills:
                break
        for number in (signal.SIGKILL, signal.SIGCONT):
            self._contest(number)
        assert in_child(self._source_state) == source, "The source was touched."
        in_child(self._check_pruning)
        return self.tally

    def _trial(self, trial, stage):
        seed = SEEDS[self.held == SEEDS[0]]
        options = {**options_for(self.target, self.table, seed), "as_of": datetime.now(UTC)}
        run = f"{self.table}/run{trial}"
        reached = self._run_and_kill(options, run, stage)
        recovery = self.random.choice(["retry", "rerun"])
        found = in_child(self._check_and_recover, options, run, reached, recovery)
        self.held = seed
        if reached != _DONE:
            self.tally.update(["kills", f"in {reached}", f"reader saw {found}", recovery])

    def _run_and_kill(self, options, run, stage):
        """The stage that the kill met. A run that gets to its end first is no kill."""

        def work(send):
            for name in STAGES:
                send((name, time.monotonic()))
                run_stage(Job.open(options, run, self.target.connections), name)
            send((_DONE, time.monotonic()))

        with child(work) as (process, receive):
            starts = [receive()]
            while starts[-1][0] not in (stage, _DONE):
                starts.append(receive())
            if stage:
                moment = starts[-1][1] + self.random.random() * self.seconds[stage]
                time.sleep(max(moment - time.monotonic(), 0))
                process.kill()
                with suppress(EOFError):
                    while True:
                        starts.append(receive())
        self.seconds |= {name: end - start for (name, start), (_, end) in pairwise(starts)}
        return starts[-1][0]

    def _check_and_recover(self, options, run, reached, recovery):
        connections, new = self.target.connections, self.expected[options["seed"]]
        job = Job.open(options, run, connections)
        rows = rows_in(self.target, self.table)
        assert rows in (new, self.expected.get(self.held)), "A reader saw no whole sample."
        if rows == new:
            verdict = job.run.manifest("validate")
            assert verdict and verdict.facts["passed"], "A sample went out before its verdict."
        if reached != _DONE:
            if recovery == "retry":
                for stage in STAGES[STAGES.index(reached) :]:
                    result = run_stage(Job.open(options, run, connections), stage)
            else:
                later = {**options, "as_of": datetime.now(UTC)}
                result = run_job(Job.open(later, f"{run}-again", connections))
            assert result["published"]
        assert rows_in(self.target, self.table) == new, f"The {recovery} gave other rows."
        return "new" if rows == new else "old" if rows else "no table yet"

    def _contest(self, number):
        """An older run halts between its decision and its commit, holding whatever lock there is.

        A newer one starts, and the older is then killed or let go. Either way the newer wins.
        """
        connections, seed = self.target.connections, SEEDS[self.held == SEEDS[0]]
        older, newer = (
            {**options_for(self.target, self.table, its_seed), "as_of": datetime.now(UTC)}
            for its_seed in (self.held, seed)
        )

        def hold(send):
            check = publish.check_may_replace

            def halt_once(*arguments):
                publish.check_may_replace = check
                send("holding")
                os.kill(os.getpid(), signal.SIGSTOP)

            publish.check_may_replace = halt_once
            send(run_job(Job.open(older, f"{self.table}/older{number}", connections)))

        def overtake(send):
            send(run_job(Job.open(newer, f"{self.table}/newer{number}", connections)))

        with child(hold) as (holder, from_holder):
            from_holder()
            os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
            with child(overtake) as (rival, from_rival):
                rival.join(1.5 * sum(self.seconds.values()))  # It ends, or waits for the lock.
                os.kill(holder.pid, number)
                if number == signal.SIGCONT:
                    from_holder()
                assert from_rival()["published"]
        assert in_child(rows_in, self.target, self.table) == self.expected[seed], "The older won."
        self.held = seed
        self.tally["contests"] += 1

    def _source_state(self):
        source = locate(f"{self.target.root}/source", self.target.connections)
        return {
            path: (source.at(path).checksum(), info.get("mtime") or info["LastModified"])
            for path, info in source.files().items()
        }

    def _check_pruning(self):
        """Each job keeps its note and its published run, and nothing else."""
        connections = self.target.connections
        workdir = locate(f"{self.target.root}/work", connections)
        prune(workdir, connections, keep=0, idle_hours=0)
        left = {tuple(path[len(workdir.path) + 1 :].split("/")[:2]) for path in workdir.files()}
        wanted = set()
        for table in {job for job, _ in left}:
            job = Job.open(options_for(self.target, table, 0), "any/run", connections)
            wanted |= {(table, "published.json"), tuple(job.published_run().name.split("/"))}
        assert left == wanted, f"Pruning left or lost {left ^ wanted}"
        beside = locate(f"{self.target.root}/out", connections).files()
        assert not [path for path in beside if path.endswith(".partial")]
