"""`sample` beside `twinning`, on 100,000 rows, once both are imported."""

import time

from twinning import twin

from benchmarks.synthetic import synthetic_table
from pcaqs_airflow import sample

SEEDS = 24  # The lots that a seed draws decide how many splits there are.

frame = synthetic_table(100_000).to_pandas().drop(columns="id")
sample(frame[:2000], 0.05)

started = time.monotonic()
for seed in range(SEEDS):
    sample(frame, 0.05, seed=seed)
ours, started = (time.monotonic() - started) / SEEDS, time.monotonic()
twin(frame.to_numpy("f8").copy(order="C"), 20, u1=0)
theirs = time.monotonic() - started
print(f"sample {ours:.2f} s, twinning {theirs:.1f} s: {theirs / ours:.0f} times as fast")
