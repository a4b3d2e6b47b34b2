"""Rows as the core sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NULL_CODE = 0
OTHER_CODE = 1
FIRST_CATEGORY_CODE = 2
LARGEST_NUMBER = 1e9


@dataclass(frozen=True)
class Features:
    """Some rows of a table, one C-contiguous array row for each column.

    Attributes:
        numbers: (number columns, rows). Centred on the source's median and divided by its
            standard deviation, within +-LARGEST_NUMBER. NaN stands for null, NaN and infinity.
        codes: (category columns, rows). NULL_CODE, OTHER_CODE for a value outside the column's
            vocabulary, or FIRST_CATEGORY_CODE plus the value's rank by frequency.

    Either array may have no columns.
    """

    numbers: NDArray[np.float32]
    codes: NDArray[np.uint8]

    def __len__(self) -> int:
        return int(self.numbers.shape[1])

    def take(self, rows: NDArray[np.integer]) -> Features:
        return Features(self.numbers.take(rows, axis=1), self.codes.take(rows, axis=1))

    @staticmethod
    def concatenate(parts: Sequence[Features]) -> Features:
        return Features(
            np.concatenate([part.numbers for part in parts], axis=1),
            np.concatenate([part.codes for part in parts], axis=1),
        )
