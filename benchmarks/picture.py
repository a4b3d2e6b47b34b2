"""The README's picture: group averages from our samples and from random ones, beside the truth.

python -m benchmarks.picture docs/averages.png
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pcaqs_airflow
from pcaqs_airflow.demo import write_flights

RATE, SEEDS, FEWEST_FLIGHTS = 0.05, 10, 10_000


def main(out: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flights = pd.read_parquet(write_flights(Path(folder, "flights.parquet")))

    def averages(rows: pd.DataFrame) -> pd.Series:
        return rows.groupby("carrier")["arr_delay"].mean()

    truth = averages(flights)[flights["carrier"].value_counts() >= FEWEST_FLIGHTS].sort_values()
    methods = {
        "Random": ("#c2571a", -0.17, lambda seed: flights.sample(frac=RATE, random_state=seed)),
        "pcaqs": ("#1769aa", 0.17, lambda seed: pcaqs_airflow.sample(flights, RATE, seed=seed)),
    }
    figure, axes = plt.subplots(figsize=(8, 3.6), dpi=110, layout="constrained")
    places = np.arange(len(truth))
    axes.hlines(
        truth, places - 0.38, places + 0.38, color="black", linewidth=1, label="All flights"
    )
    for name, (colour, shift, draw) in methods.items():
        found = np.array([averages(draw(seed))[truth.index] for seed in range(SEEDS)])
        error = np.sqrt(np.mean((found - truth.to_numpy()) ** 2))
        label = f"{name}: typical error {error:.2f} minutes"
        axes.scatter(np.tile(places + shift, SEEDS), found, 12, colour, alpha=0.6, label=label)
    axes.set_xticks(places, truth.index)
    axes.set(xlabel="Carrier", ylabel="Average arrival delay, minutes")
    axes.set_title(f"{SEEDS} samples of {RATE:.0%} of {len(flights):,} flights", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(out)


if __name__ == "__main__":
    main(sys.argv[1])
