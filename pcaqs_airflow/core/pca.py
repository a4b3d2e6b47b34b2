"""Principal components of standardised, mean-imputed columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.jit import kernel
from pcaqs_airflow.core.products import gram

_NEGLIGIBLE_VARIANCE = 1e-10
_WIDEST_EXACT = 512


@dataclass(frozen=True)
class Components:
    """Leading components, as a map from `Features.numbers` of the guiding columns.

    Attributes:
        variances: (components,) Largest first.
        total_variance: That of all components, kept or not.
        axes: (components, columns) Unit vectors, each with its largest entry positive.
        means: (columns,) The pilot's means in feature units, which stand in for missing values.
        factors: (columns,) Standard deviations in one feature unit; 0 for a constant column.
    """

    variances: NDArray[np.float64]
    total_variance: float
    axes: NDArray[np.float64]
    means: NDArray[np.float64]
    factors: NDArray[np.float64]

    def scores(self, numbers: NDArray[np.float32], count: int) -> NDArray[np.float64]:
        """The first `count` component scores of each row, as (count, rows)."""
        scores = np.zeros((min(count, len(self.axes)), numbers.shape[1]))
        _project(numbers, self.means, self.axes[:count] * self.factors, scores)
        return scores


def fit_components(pilot: NDArray[np.float32], most: int, rng: np.random.Generator) -> Components:
    """The leading components of `pilot`, which is (columns, rows) with NaN for missing values."""
    missing = np.isnan(pilot)
    centred = np.where(missing, 0, pilot).astype(np.float64)
    means = centred.sum(axis=1) / np.maximum(pilot.shape[1] - missing.sum(axis=1), 1)
    centred -= means[:, None]
    centred[missing] = 0
    sds = np.sqrt(np.vecdot(centred, centred) / max(pilot.shape[1], 1))
    factors = np.divide(1, sds, out=np.zeros_like(sds), where=sds > 0)
    if not factors.any():
        return Components(np.empty(0), 0.0, np.empty((0, len(pilot))), means, factors)
    centred *= (factors / np.sqrt(pilot.shape[1]))[:, None]
    if len(pilot) > _WIDEST_EXACT:
        from sklearn.utils.extmath import randomized_svd  # Slow to import, and rarely needed.

        count, seed = min(most, *pilot.shape), int(rng.integers(2**32))
        _, singular, axes = randomized_svd(centred.T, count, n_iter=4, random_state=seed)
        variances = singular**2
    else:
        values, vectors = np.linalg.eigh(gram(centred))
        variances, axes = values[::-1][:most], vectors.T[::-1][:most]
    real = variances > _NEGLIGIBLE_VARIANCE
    total = float(np.count_nonzero(factors))
    return Components(variances[real], total, canonical_signs(axes[real]), means, factors)


def canonical_signs(axes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Make each axis's largest entry positive. Near ties go to the first, whatever the rounding."""
    if not axes.size:
        return axes
    sizes = np.abs(axes)
    leading = (sizes >= sizes.max(axis=1, keepdims=True) * (1 - 1e-6)).argmax(axis=1)
    return np.asarray(axes * np.sign(axes[np.arange(len(axes)), leading])[:, None])


@kernel
def _project(
    numbers: NDArray[np.float32],
    means: NDArray[np.float64],
    weights: NDArray[np.float64],
    scores: NDArray[np.float64],
) -> None:
    """Unlike BLAS, this gives equal rows equal scores wherever they stand, so ties hold."""
    block = 1024
    deviations = np.empty(block)
    for start in range(0, numbers.shape[1], block):
        for column in range(len(numbers)):
            values, mean = numbers[column, start : start + block], means[column]
            for row in range(len(values)):
                deviations[row] = values[row] - mean if values[row] == values[row] else 0.0
            for component in range(len(scores)):
                out, weight = scores[component, start : start + block], weights[component, column]
                for row in range(len(values)):
                    out[row] += weight * deviations[row]
