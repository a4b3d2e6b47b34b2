"""python -m tests.faults --kills 200 --seed 0

The seed fixes the choices. The instruction that a kill meets also depends on the machine's load.
"""

import argparse
import gc
import sys
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from random import Random

import tests.conftest  # noqa: F401 (keeps the user's configuration and credentials out)
from tests.faults.kills import Campaign, undisturbed_rows
from tests.faults.targets import CONTROL, TARGETS, local


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--targets", nargs="+", choices=TARGETS | CONTROL, default=list(TARGETS))
    arguments = parser.parse_args()

    # Where every stage is killed, the share of kills is double.
    turns = [*arguments.targets, *(name for name in arguments.targets if name in ("local", "s3"))]
    shares = [turns[kill % len(turns)] for kill in range(arguments.kills)]
    broken = False
    with tempfile.TemporaryDirectory() as scratch:
        # This also loads the kernels and templates, once for all children.
        expected = undisturbed_rows(local(Path(scratch), None))
        for system in ("postgres", "duckdb", "delta", "iceberg"):
            import_module(f"pcaqs_airflow.io.{system}.writer")
        gc.freeze()
        for name in dict.fromkeys(shares):
            folder = Path(scratch, name)
            folder.mkdir()
            with ExitStack() as stack:
                target = (TARGETS | CONTROL)[name](folder, stack)
                campaign = Campaign(target, expected, Random(f"{arguments.seed} {name}"))
                try:
                    print(f"{name}: held {dict(sorted(campaign.run(shares.count(name)).items()))}")
                except AssertionError as error:
                    print(f"{name}: BROKEN {dict(campaign.tally)}\n{error}")
                    broken = True
                sys.stdout.flush()
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
