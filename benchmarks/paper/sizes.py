"""How many rows the paper's rule keeps, and how many its Table 3 seems to have compared."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks.paper import display, samplers
from benchmarks.paper.datasets import Dataset, interactions, mixture

SEEDS = 100
RATE = 0.05
COMPONENTS = (2, 3, 5, 10, 0.7)
FEW_ROWS = (3, 5, 10, 21, 300)


def measure(public: dict[str, Dataset], seeds: int) -> dict[str, pd.DataFrame]:
    tables = [*public.values(), mixture(1_000_000), interactions(6_000)]
    kept = [
        {
            "table": data.name,
            "rows": f"{len(data):,}",
            "components": samplers.name_components(k),
            "kept": len(samplers.paper_rule(data, RATE, 0, k).rows) / len(data),
        }
        for data in tables
        for k in COMPONENTS
    ]
    points, rng = mixture(20_000).standardised(), np.random.default_rng(0)
    signs = {rows: np.repeat([1 / rows, -1 / rows], rows) for rows in FEW_ROWS}
    floors = [
        {
            "rows on each side": rows,
            "mmd": sign @ rbf_kernel(rng.choice(points, 2 * rows, replace=False), gamma=1) @ sign,
        }
        for rows, sign in signs.items()
        for _ in range(seeds)
    ]
    return {"kept": pd.DataFrame(kept), "floors": pd.DataFrame(floors)}


def present(results: dict[str, pd.DataFrame], out: Path) -> str:
    kept = display.means(results["kept"], ["table", "rows", "components"], ["kept"])
    floors = display.means(results["floors"], ["rows on each side"], ["mmd"])
    return "\n\n".join(
        [
            f"## Share of rows that the paper's rule keeps when asked for {RATE:.0%}",
            display.markdown(kept, ["table", "rows"], "components", lambda kept, _: f"{kept:.1%}"),
            "## Squared MMD at gamma=1 between two random draws of Synthetic 30",
            display.markdown(floors, ["rows on each side"]),
        ]
    )
