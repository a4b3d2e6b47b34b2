"""Reproduce the paper's experiments, with its rule at its real size and at equal size.

    pip install -e '.[benchmarks]'
    python -m benchmarks.paper --tables FOLDER [--out FOLDER] [--only STUDY ...]

It writes tables.md and the plots. docs/paper.md lists the public tables that FOLDER must hold.
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.paper import classifiers, coefficients, convergence, distances, rules, sizes
from benchmarks.paper.datasets import PUBLIC, load_public

STUDIES = {
    "sizes": sizes,
    "distances": distances,
    "convergence": convergence,
    "classifiers": classifiers,
    "coefficients": coefficients,
    "rules": rules,
}
PREFACE = """# The paper's experiments: all the figures

Written by `python -m benchmarks.paper`. [The paper, reproduced](../paper.md) explains them.
Each cell is a mean, with its standard error in brackets."""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tables", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--out", type=Path, default=Path("build/paper"), metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", type=int, help="repetitions, in place of each study's own")
    options = parser.parse_args()
    files = [options.tables / f"{source.file}.parquet" for source in PUBLIC.values()]
    if missing := [file.name for file in files if not file.exists()]:
        parser.error(f"{options.tables} lacks {', '.join(missing)}. See docs/paper.md.")

    # The product warns whenever the paper's rule overshoots, which here is the subject.
    logging.getLogger("pcaqs_airflow").setLevel(logging.ERROR)
    options.out.mkdir(parents=True, exist_ok=True)
    public, sections = load_public(options.tables), [PREFACE]
    for name in options.only:
        study = STUDIES[name]
        with threadpool_limits(1):
            results = study.measure(public, options.seeds or study.SEEDS)
        sections.append(study.present(results, options.out))
        print(sections[-1], end="\n\n", flush=True)
    (options.out / "tables.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
