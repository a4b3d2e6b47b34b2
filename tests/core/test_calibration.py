import numpy as np

from pcaqs_airflow.core.calibration import Calibration, is_plausible

RATE = 0.2


def test_every_row_has_one_chance_and_the_totals_improve():
    rng = np.random.default_rng(0)
    features = rng.gamma(4, size=(5, 3000))
    features -= features.mean(axis=1, keepdims=True)
    odds = np.full(3000, 1 / RATE - 1)
    pilot = np.flatnonzero(rng.random(3000) < 0.3)
    calibration = Calibration.fit(features[:, pilot], odds[pilot], 0.3)
    sums, draws, before, after = np.zeros(3000), np.zeros(3000), 0, 0
    for _ in range(1500):
        drawn = np.flatnonzero(rng.random(3000) < RATE)
        error = features[:, drawn].sum(axis=1) / RATE
        factors = calibration.factors(features[:, drawn], odds[drawn], error)
        sums[drawn], draws[drawn] = sums[drawn] + factors, draws[drawn] + 1
        before += error @ error
        after += np.square(features[:, drawn] @ factors / RATE).sum()
    # With a row's own pull in its factor, the most unusual tenth would lose over 2% of its chance.
    by_leverage = np.argsort(np.square(features).sum(axis=0)).reshape(10, -1)
    np.testing.assert_allclose((sums / draws)[by_leverage].mean(axis=1), 1, atol=0.006)
    assert after < 0.4 * before


def test_honest_counts_are_plausible_and_a_slight_trend_is_not():
    rng, exact = np.random.default_rng(0), np.array([0, 1, 3, *[20_000] * 20])
    assert all(
        is_plausible([rng.binomial(exact, RATE) / RATE], [exact], 1 / RATE) for _ in range(2000)
    )
    tilted = rng.binomial(exact, RATE * np.linspace(0.9, 1.1, len(exact))) / RATE
    assert not is_plausible([tilted], [exact], 1 / RATE)
