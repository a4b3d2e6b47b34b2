"""What users run today. None of these checks its sample.

python -m benchmarks.speed.peers NAME FOLDER OUT.parquet
"""

import sys


def script(folder: str, out: str) -> None:
    """PCA-QS in pandas and scikit-learn: three components, ten bins, 5%."""
    import pandas as pd
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import StandardScaler

    frame = pd.read_parquet(folder)
    scores = PCA(3).fit_transform(StandardScaler().fit_transform(frame.drop(columns="id")))
    first, second, third = (pd.qcut(score, 10, labels=False) for score in scores.T)
    kept = frame.groupby(first + 10 * second + 100 * third).sample(frac=0.05, random_state=0)
    kept.to_parquet(out, index=False)


def pandas(folder: str, out: str) -> None:
    import pandas as pd

    pd.read_parquet(folder).sample(frac=0.05, random_state=0).to_parquet(out, index=False)


def duckdb(folder: str, out: str, rate: str = "0.05") -> None:
    import duckdb

    duckdb.read_parquet(f"{folder}/*.parquet").query(
        "source", f"SELECT * FROM source USING SAMPLE {100 * float(rate):g} PERCENT (reservoir, 0)"
    ).write_parquet(out)


def scan(folder: str, out: str) -> None:
    import pyarrow.dataset

    for _ in pyarrow.dataset.dataset(folder).to_batches():
        pass


if __name__ == "__main__":
    {job.__name__: job for job in (script, pandas, duckdb, scan)}[sys.argv[1]](*sys.argv[2:])
