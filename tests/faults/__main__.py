"""python -m tests.faults --kills 200 --seed 0

The seed fixes the choices. The instruction that a kill meets also depends on the machine's load.
"""

import argparse
import gc
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path
from random import Random

import tests.conftest  # noqa: F401 (keeps the user's configuration and credentials out)
from tests.faults.kills import Campaign
from tests.faults.scenarios import SCENARIOS, undisturbed_rows
from tests.faults.targets import CONTROL, TARGETS, local

_ONE_FILE = ("local", "s3", *CONTROL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--targets", nargs="+", choices=TARGETS | CONTROL, default=list(TARGETS))
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument(
        "--commit-share", type=float, default=0.3, help="of kills, during or just after a commit"
    )
    arguments = parser.parse_args()

    pairs = [
        (target, scenario)
        for scenario in arguments.scenarios
        for target in arguments.targets
        if not (scenario == "partitions" and target in _ONE_FILE)
    ]
    broken, total = False, Counter()
    with tempfile.TemporaryDirectory() as scratch:
        # This also loads the kernels and templates, once for all children.
        expected = undisturbed_rows(local(Path(scratch), None))
        for system in ("postgres", "duckdb", "delta", "iceberg"):
            import_module(f"pcaqs_airflow.io.{system}.writer")
        gc.freeze()
        for (name, kind), kills in Counter(islice(cycle(pairs), arguments.kills)).items():
            folder, label = Path(scratch, f"{name}-{kind}"), f"{name}, {kind}"
            folder.mkdir()
            with ExitStack() as stack:
                target, scenario = (
                    (TARGETS | CONTROL)[name](folder, stack),
                    SCENARIOS[kind](expected),
                )
                random = Random(f"{arguments.seed} {label}")
                campaign = Campaign(target, scenario, random, arguments.commit_share)
                try:
                    print(f"{label}: held {dict(sorted(campaign.run(kills).items()))}")
                except AssertionError as error:
                    print(f"{label}: BROKEN {dict(campaign.tally)}\n{error}")
                    broken = True
                total += campaign.tally
                sys.stdout.flush()
    print(f"In all: {dict(sorted(total.items()))}")
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
