"""Evidently's default drift test. Run this with the Python of an environment that has Evidently.

It reads lines of two Parquet paths, the reference and the current rows, and answers 1 for drift.
"""

import sys
import warnings

import pandas as pd
from evidently import Report
from evidently.presets import DataDriftPreset

DRIFT_SHARE = 0.5  # Evidently's default: a table has drifted if half of its columns have.

warnings.simplefilter("ignore")
for line in sys.stdin:
    reference, current = map(pd.read_parquet, line.rstrip("\n").split("\t"))
    # It raises an error for a column without values, so those are left out.
    kept = [
        name for name in reference if reference[name].notna().any() and current[name].notna().any()
    ]
    result = Report([DataDriftPreset()]).run(current[kept], reference[kept])
    print(int(result.dict()["metrics"][0]["value"]["share"] >= DRIFT_SHARE), flush=True)
