"""The paper's 30-feature synthetic table, at any size.

    python -m benchmarks.synthetic FOLDER MILLIONS

Two Gaussian classes, 90:10, differ by 1.5 in each of 20 informative columns. Five more columns
mix those, two repeat them and three are noise. A million rows take about 180 MB as Parquet.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROWS_PER_FILE = 1_000_000
ROWS_PER_GROUP = 131_072

_INFORMATIVE, _MIXED, _REPEATED, _NOISE = 20, 5, 2, 3
_MINORITY_SHARE = 0.1
_MINORITY_SHIFT = 1.5
_MIXING_SEED = 1_000_000


def synthetic_table(rows: int = ROWS_PER_FILE, part: int = 0) -> pa.Table:
    """Return columns `id`, `x0` to `x29` and the label `y`. Parts share one distribution."""
    rng = np.random.default_rng(part)
    in_minority = rng.random(rows) < _MINORITY_SHARE
    signal = rng.standard_normal((rows, _INFORMATIVE), np.float32)
    signal[in_minority] += _MINORITY_SHIFT
    noise = rng.standard_normal((rows, _NOISE), np.float32)
    mix = np.random.default_rng(_MIXING_SEED).standard_normal((_INFORMATIVE, _MIXED), np.float32)

    features = [*signal.T, *(signal @ mix).T, *signal.T[:_REPEATED], *noise.T]
    return pa.table(
        {
            "id": np.arange(part * rows, (part + 1) * rows),
            **{f"x{number}": values for number, values in enumerate(features)},
            "y": in_minority.astype(np.int8),
        }
    )


def write_synthetic(folder: Path, millions: int) -> None:
    """Write one Parquet file for each million rows."""
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(millions):
        path = folder / f"part-{part:04}.parquet"
        pq.write_table(synthetic_table(part=part), path, row_group_size=ROWS_PER_GROUP)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the synthetic table as Parquet.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("millions", type=int)
    arguments = parser.parse_args()
    write_synthetic(arguments.folder, arguments.millions)
