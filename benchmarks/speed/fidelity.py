"""A large sample's energy gain, by exact one-dimensional distances along fresh projections.

    python -m benchmarks.speed.fidelity FOLDER SAMPLE.parquet

It shares no code, bins or directions with the gate.
"""

from __future__ import annotations

import sys

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import ortho_group


def sliced_energy_gain(source: NDArray, sample: NDArray, frames: int = 2) -> float:
    """Both are (columns, rows), on one scale. Each frame is an orthogonal set of directions."""
    rows, size = source.shape[1], sample.shape[1]
    levels = np.arange(1, rows) / rows
    error = expected = 0.0
    for frame in range(frames):
        for direction in ortho_group.rvs(len(source), random_state=frame).astype(source.dtype):
            whole, part = np.sort(direction @ source), np.sort(direction @ sample)
            below = np.cumsum(np.bincount(np.searchsorted(whole, part), minlength=rows + 1))
            gaps = np.diff(whole).astype(np.float64)
            error += gaps @ (below[: rows - 1] / size - levels) ** 2
            expected += gaps @ (levels * (1 - levels)) * (1 / size - 1 / rows)
    return expected / error


def standardised(source: pd.DataFrame, sample: pd.DataFrame) -> tuple[NDArray, NDArray]:
    whole, part = (frame.drop(columns="id").to_numpy("f4").T for frame in (source, sample))
    means, sds = (
        f(whole, axis=1, keepdims=True, dtype="f8").astype("f4") for f in (np.mean, np.std)
    )
    return (whole - means) / sds, (part - means) / sds


if __name__ == "__main__":
    from benchmarks.exact import ExactScorer
    from benchmarks.synthetic import synthetic_table
    from pcaqs_airflow import sample

    gain = sliced_energy_gain(*standardised(*map(pd.read_parquet, sys.argv[1:])))
    small = synthetic_table(16_384).to_pandas()
    kept = sample(small, 1 / 16)
    exact = 1 / ExactScorer(small.drop(columns="id")).errors(kept)["energy"]
    print(f"Energy gain: {gain:.2f}.", end=" ")
    print(
        f"On 16,384 rows the estimate is {sliced_energy_gain(*standardised(small, kept)):.2f}",
        end=" ",
    )
    print(f"where the exact gain is {exact:.2f}.")
