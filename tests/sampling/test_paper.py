import math

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from pcaqs_airflow import sample
from pcaqs_airflow.core.grid_shape import PRESETS
from pcaqs_airflow.errors import SettingsError

PAPER = {"selection": "random", "allocation": "ceil"}


def correlated(rows, columns):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(rows, columns)) * 0.8 ** np.arange(columns)
    return pd.DataFrame(factors @ rng.normal(size=(columns, columns)))


def strata_by_pandas(frame, components, bins):
    scores = pd.DataFrame(PCA(components).fit_transform(StandardScaler().fit_transform(frame)))

    def cut(score):
        inner = score.quantile(np.arange(1, bins) / bins)
        return pd.cut(score, [-np.inf, *inner, np.inf], right=False, labels=False)

    return scores.apply(cut).apply(tuple, axis=1)


@pytest.mark.parametrize(("components", "bins"), [(1, 10), (2, 10), (3, 7), (21, 30)])
def test_ceil_rule_matches_a_plain_pandas_version(components, bins, small_chunks):
    frame = correlated(3000, 24)
    strata = strata_by_pandas(frame, components, bins)
    sizes = strata.value_counts()
    expected = sizes.map(lambda size: math.ceil(size / 16))

    kept = sample(frame, rate=1 / 16, components=components, bins=bins, **PAPER)

    assert strata[kept.index].value_counts().to_dict() == expected.to_dict()
    weights = strata[kept.index].map((sizes / expected).to_dict())
    assert np.allclose(kept["sample_weight"], weights)


def test_exact_allocation_keeps_each_stratum_within_a_row(small_chunks):
    frame = correlated(3000, 6)
    strata = strata_by_pandas(frame, 2, 8)
    kept = sample(frame, rate=0.05, components=2, bins=8, selection="random")
    taken = strata[kept.index].value_counts()
    assert "sample_weight" not in kept
    assert taken.sub(strata.value_counts() * 0.05, fill_value=0).abs().max() < 1


@pytest.mark.parametrize(
    "options",
    [
        *({"components": rule} for rule in (5, 0.9, "gap", "capped", "cv")),
        {"components": 12, "bins": "paper"},
        {"bins": 4, "smoothing": 5},
        *({"preset": name} for name in PRESETS),
    ],
    ids=str,
)
def test_every_rule_keeps_the_size_and_beats_random(options):
    frame = correlated(1000, 24)
    scores = PCA(1).fit_transform(StandardScaler().fit_transform(frame))[:, 0]
    upper = scores > np.median(scores)
    draws = [sample(frame, rows=200, selection="random", seed=s, **options) for s in range(16)]
    assert {len(kept) for kept in draws} == {200}
    # Simple random samples have a mean square of 40, and pass this one time in a thousand.
    assert np.mean([(upper[kept.index].sum() - 100) ** 2 for kept in draws]) < 10


def test_weights_never_replace_a_source_column():
    frame = correlated(200, 3).assign(sample_weight=2.0)
    with pytest.raises(SettingsError, match="weight_column"):
        sample(frame, rate=0.1, **PAPER)
    kept = sample(frame, rate=0.1, weight_column="w", **PAPER)
    assert (kept["sample_weight"] == 2).all()
    assert kept["w"].sum() == pytest.approx(200)
