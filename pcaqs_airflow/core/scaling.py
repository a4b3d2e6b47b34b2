"""Put a column of any magnitude on a common scale."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.features import LARGEST_NUMBER
from pcaqs_airflow.core.jit import kernel

# Beyond this, one wild value would squash all the others into a single float32.
_WIDEST_SCALE = 1e6


def centre_and_scale(pilot: NDArray[np.floating], mean: float, sd: float) -> tuple[float, float]:
    """The pilot's median, and the column's standard deviation unless wild values inflate it."""
    values = np.sort(pilot[np.isfinite(pilot)]).astype(np.float64)
    if not len(values):
        return mean, sd or 1.0
    centre = float(values[len(values) // 2])
    half_deviations = np.abs(values / 2 - centre / 2)
    half_deviations = np.sort(half_deviations[half_deviations > 0])
    if len(half_deviations):
        sd = min(sd, _WIDEST_SCALE * float(half_deviations[(len(half_deviations) - 1) // 2]))
    return centre, max(sd, 1e-300) if sd else 1.0


@kernel
def standardise(
    values: NDArray[np.floating], centre: float, scale: float, out: NDArray[np.float32]
) -> None:
    """Write (values - centre) / scale to `out`, with NaN for whatever is not finite."""
    half_centre, factor = 0.5 * centre, 2.0 / scale  # Halves, so that no difference overflows.
    for row in range(len(values)):
        value = np.float64(values[row])
        scaled = min(max((0.5 * value - half_centre) * factor, -LARGEST_NUMBER), LARGEST_NUMBER)
        out[row] = scaled if abs(value) < np.inf else np.nan


def warm_up() -> None:
    """Numba starts up at the first call of any kernel."""
    standardise(np.frombuffer(b"", np.float64), 0.0, 1.0, np.empty(0, np.float32))
