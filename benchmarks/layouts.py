"""Whether the pipeline keeps the energy gain of the in-memory call, however the files are laid out.

    python -m benchmarks.layouts

The table is a million rows of the synthetic one. Errors are averaged over seeds, then inverted.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import harmonic_mean

import pandas as pd

import pcaqs_airflow
from benchmarks.speed.fidelity import sliced_energy_gain, standardised
from benchmarks.synthetic import synthetic_table

SEEDS = {0.001: 8, 0.05: 3, 0.9: 1}  # For each rate. Small samples vary most.
FILES = (1, 1000)


def write_files(table: pd.DataFrame, files: int, folder: Path) -> Path:
    folder.mkdir()
    step = len(table) // files
    for file in range(files):
        table[file * step : (file + 1) * step].to_parquet(folder / f"{file:04}", index=False)
    return folder


def published(source: Path, rate: float, seed: int) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        sample = Path(folder, "sample.parquet")
        pcaqs_airflow.run(source, sample, rate=rate, seed=seed, key="id", workdir=folder)
        return pd.read_parquet(sample)


def gain(table: pd.DataFrame, samples: Iterable[pd.DataFrame]) -> str:
    gains = [sliced_energy_gain(*standardised(table, kept)) for kept in samples]
    return f"{harmonic_mean(gains):.2f}"


def main() -> None:
    shuffled = synthetic_table().to_pandas()
    print("| Order | Rate | In memory | One file | 1,000 files |\n|---|---|---|---|---|")
    for order, table in (("shuffled", shuffled), ("sorted", shuffled.sort_values("x0"))):
        with tempfile.TemporaryDirectory() as folder:
            sources = [write_files(table, files, Path(folder, str(files))) for files in FILES]
            ways = [partial(pcaqs_airflow.sample, table, key="id")]
            ways += [partial(published, source) for source in sources]
            for rate, seeds in SEEDS.items():
                gains = (gain(table, (way(rate, seed=s) for s in range(seeds))) for way in ways)
                print(f"| {order} | {rate:.1%} | {' | '.join(gains)} |", flush=True)


if __name__ == "__main__":
    main()
