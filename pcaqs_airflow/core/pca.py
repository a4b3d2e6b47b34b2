"""Principal components of standardised, mean-imputed columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_NEGLIGIBLE_VARIANCE = 1e-10


@dataclass(frozen=True)
class Components:
    """Leading components, as a map from `Features.numbers` of the guiding columns.

    Attributes:
        variances: (components,) Largest first.
        total_variance: That of all components, kept or not.
        axes: (components, columns) Unit vectors, each with its largest entry positive.
        means: (columns,) The source's means in feature units, which stand in for missing values.
        factors: (columns,) Standard deviations in one feature unit; 0 for a constant column.
    """

    variances: NDArray[np.float64]
    total_variance: float
    axes: NDArray[np.float64]
    means: NDArray[np.float64]
    factors: NDArray[np.float64]
