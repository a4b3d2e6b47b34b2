"""A table of card payments that grows by the week, with a rare class."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa

START = pd.Timestamp("2024-01-01")


def week(number: int, rows: int = 4000, seed: int = 0) -> pd.DataFrame:
    random = np.random.default_rng([seed, number])
    rows = round(rows * random.uniform(0.9, 1.1))
    risk = random.normal(size=rows)
    return pd.DataFrame(
        {
            "id": 1_000_000 * number + np.arange(rows),
            "at": START + pd.to_timedelta(number + np.sort(random.random(rows)), "W").floor("s"),
            "week": number + 1,
            "amount": random.lognormal(3, 1, rows).round(2),
            "risk": risk,
            "twin": random.normal(size=rows),
            "echo": 0.9 * risk + 0.44 * random.normal(size=rows),
            "warmth": 10 + 8 * np.sin(number / 4) + random.normal(size=rows),
            "channel": random.choice(["web", "shop", "phone"], rows, p=[0.6, 0.3, 0.1]),
            "email": [f"user{n}@example.com" for n in random.integers(10**9, size=rows)],
            "repaid": risk + random.normal(size=rows) < 0,
            "fraud": (risk + random.normal(size=rows) > 3.4).astype(int),
        }
    )


def arrow(frame: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(frame, preserve_index=False)
