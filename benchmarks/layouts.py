"""Whether the pipeline keeps the energy gain of the in-memory call, however the files are laid out.

    python -m benchmarks.layouts

The table is a million rows of the synthetic one.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import pandas as pd

import pcaqs_airflow
from benchmarks.speed.fidelity import sliced_energy_gain, standardised
from benchmarks.synthetic import synthetic_table

RATES, FILES = (0.001, 0.05, 0.9), (1, 1000)


def through_files(table: pd.DataFrame, files: int) -> list[pd.DataFrame]:
    with tempfile.TemporaryDirectory() as folder:
        source, step = Path(folder, "source"), len(table) // files
        source.mkdir()
        for file in range(files):
            table[file * step : (file + 1) * step].to_parquet(source / f"{file:04}", index=False)
        samples = []
        for rate in RATES:
            sample = Path(folder, f"{rate}.parquet")
            pcaqs_airflow.run(source, sample, rate=rate, key="id", workdir=Path(folder, "runs"))
            samples.append(pd.read_parquet(sample))
        return samples


def main() -> None:
    shuffled = synthetic_table().to_pandas()
    print("| Order | Rate | In memory | One file | 1,000 files |\n|---|---|---|---|---|")
    for order, table in (("shuffled", shuffled), ("sorted", shuffled.sort_values("x0"))):
        in_memory = [pcaqs_airflow.sample(table, rate, key="id") for rate in RATES]
        published = (through_files(table, files) for files in FILES)
        for rate, *samples in zip(RATES, in_memory, *published, strict=True):
            gains = (f"{sliced_energy_gain(*standardised(table, kept)):.2f}" for kept in samples)
            print(f"| {order} | {rate:.1%} | {' | '.join(gains)} |", flush=True)


if __name__ == "__main__":
    main()
