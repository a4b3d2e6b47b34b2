"""Every night, refresh a training set. Each one that is published triggers training.

A source that is half loaded or has lost a column is refused: the last good set stays, and nothing
is trained. The settings are in `include/training_set.yaml`, which `pcaqs run --config` reads too.
"""

import os
from pathlib import Path

from airflow.sdk import DAG, Asset, task

from pcaqs_airflow import DownsampleTaskGroup

HOME = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "pcaqs-examples/training").expanduser()
PAYMENTS, TRAINING_SET = HOME / "payments", HOME / "training_set.parquet"
FEATURES = ["amount", "velocity", "distance", "account_age"]


@task
def make_up_payments() -> None:
    import pandas as pd
    from sklearn.datasets import make_classification

    if not PAYMENTS.exists():
        values, fraud = make_classification(20_000, len(FEATURES), weights=[0.98], random_state=0)
        payments = pd.DataFrame(values, columns=FEATURES).assign(fraud=fraud)
        PAYMENTS.mkdir(parents=True)
        payments.reset_index(names="payment_id").to_parquet(PAYMENTS / "first.parquet")


@task
def train() -> dict[str, float]:
    import pandas as pd
    from sklearn.linear_model import LogisticRegression

    rows = pd.read_parquet(TRAINING_SET)
    # Fraud is over-sampled. The weights undo that, and as a feature they would give it away.
    model = LogisticRegression().fit(rows[FEATURES], rows.fraud, sample_weight=rows.sample_weight)
    risk = model.predict_proba(rows[FEATURES])[:, 1]
    return {
        "rows": len(rows),
        "mean_risk": float(risk @ rows.sample_weight / rows.sample_weight.sum()),
    }


with DAG("training_set_refresh", schedule="0 4 * * *", doc_md=__doc__, tags={"pcaqs"}):
    payments = DownsampleTaskGroup(
        group_id="payments",
        config=Path(__file__).parents[1] / "include/training_set.yaml",
        source=PAYMENTS,
        destination=TRAINING_SET,
        workdir=HOME / "_pcaqs",
        asset=Asset("fraud_training_set"),
    )
    make_up_payments() >> payments
    payments.then_prune(keep=7)

# A paused DAG misses asset events, so this one starts unpaused. Only a publication runs it.
with DAG(
    "train_fraud_model", schedule=payments.asset, is_paused_upon_creation=False, tags={"pcaqs"}
):
    train()
