"""The benchmark's tables.

python -m benchmarks.speed.tables NAME FOLDER
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.synthetic import ROWS_PER_GROUP, synthetic_table


def millions(count: int) -> Iterator[pa.Table]:
    return (synthetic_table(part=part) for part in range(count))


def with_entities() -> Iterator[pa.Table]:
    """A million customers, each with about ten rows, scattered over all the files."""
    rng = np.random.default_rng(0)
    for part in millions(10):
        yield part.append_column("customer", pa.array(rng.integers(10**6, size=len(part))))


def wide() -> Iterator[pa.Table]:
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((2000, 20), np.float32)
    for part in range(5):
        values = mixing @ rng.standard_normal((20, 20_000), np.float32)
        values += 3 * rng.standard_normal(values.shape, np.float32)
        ids = np.arange(20_000) + part * 20_000
        yield pa.table({"id": ids, **{f"x{j}": column for j, column in enumerate(values)}})


def text_heavy() -> Iterator[pa.Table]:
    """A kilobyte of text in each row."""
    rng = np.random.default_rng(0)
    phrases = pa.array([rng.bytes(50).hex() for _ in range(50_000)])
    for part in range(10):
        table = synthetic_table(100_000, part).select(["id", "x0", "x1", "x2", "x3", "y"])
        for name in ("title", "body"):
            pieces = [phrases.take(rng.integers(len(phrases), size=len(table))) for _ in range(5)]
            table = table.append_column(name, pc.binary_join_element_wise(*pieces, " "))
        yield table


def many_categories() -> Iterator[pa.Table]:
    """A column of a million values, a few of them common."""
    rng = np.random.default_rng(0)
    for part in millions(3):
        common = rng.random(len(part)) < 0.3
        codes = np.where(common, rng.zipf(1.5, len(part)), rng.permutation(len(part))) % 10**6
        yield part.append_column("product", pa.array(codes).cast(pa.string()))


def small_files() -> Iterator[pa.Table]:
    table = synthetic_table()
    return (table.slice(start, 200) for start in range(0, len(table), 200))


TABLES: dict[str, Callable[[], Iterable[pa.Table]]] = {
    "20k": lambda: [synthetic_table(20_000)],
    "3m": lambda: millions(3),
    "10m": lambda: millions(10),
    "30m": lambda: millions(30),
    "3m-one-group": lambda: [pa.concat_tables(millions(3))],
    "30m-one-group": lambda: [pa.concat_tables(millions(30))],
    "entities": with_entities,
    "wide": wide,
    "text": text_heavy,
    "categories": many_categories,
    "small-files": small_files,
}

if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for index, table in enumerate(TABLES[name]()):
        group_rows = len(table) if name.endswith("one-group") else ROWS_PER_GROUP
        pq.write_table(table, folder / f"part-{index:04}.parquet", row_group_size=group_rows)
