"""Composite strata: the cells of a quantile grid on the leading components."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Grid:
    """For each component, its increasing cutpoints. Bins are half-open: [cut, next cut)."""

    cuts: list[NDArray[np.float64]]
