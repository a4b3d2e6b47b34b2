"""Means and covariances in one mergeable pass, as if missing values had been mean-imputed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.jit import kernel
from pcaqs_airflow.core.products import gram

Array = NDArray[np.float64]

WIDEST_COVARIANCE = 512
_SLAB_VALUES = 2**17  # Deviations are multiplied out while they are still in the CPU's cache.


@dataclass(frozen=True)
class Moments:
    """Sums over rows of d = value / unit - centre and p = 1, both 0 where a value is missing.

    Units are powers of two that keep squares finite. Centres near the means keep the sums free
    of cancellation. Each matrix has shape (blocks, width, width): one block of all columns, or,
    past WIDEST_COVARIANCE columns, a block for each column, which gives variances alone.
    """

    rows: int
    lows: Array
    highs: Array
    units: Array
    centres: Array
    dd: Array
    dp: Array
    pp: Array

    @classmethod
    def of(cls, columns: Iterable[NDArray[np.floating]], rows: int) -> Moments:
        """The moments of `columns`, in which anything that is not finite is missing."""
        columns = list(columns)
        count = len(columns)
        lows, highs, units, centres, present = (
            np.array([_describe(column) for column in columns]).reshape(count, 5).T
        )
        shape = (1, count) if count <= WIDEST_COVARIANCE else (count, 1)
        dd, dp, pp = np.zeros((3, *shape, shape[1]))
        # Only columns with gaps need products of their p, and then only in a block with others.
        gapped = np.flatnonzero((present < rows) & (shape[1] > 1))
        step = max(_SLAB_VALUES // max(count, 1), 8192)
        for start in range(0, rows, step):
            parts = [column[start : start + step] for column in columns]
            slab, sums = np.empty((count, min(step, rows - start))), np.empty(count)
            for row, part in enumerate(parts):
                sums[row] = _deviations(part, 1 / units[row], centres[row], slab[row])
            dd += gram(slab) if len(dd) == 1 else np.vecdot(slab, slab).reshape(dd.shape)
            dp += sums.reshape(*shape, 1)
            if len(gapped):
                gaps = np.array([~np.isfinite(parts[row]) for row in gapped], np.float64)
                dp[0][:, gapped] -= slab @ gaps.T
                pp[0][np.ix_(gapped, gapped)] += gaps @ gaps.T
        down = present.reshape(*shape, 1)
        pp += down + down.mT - rows if shape[1] > 1 else down
        return cls(rows, lows, highs, units, centres, dd, dp, pp)

    def __add__(self, other: Moments) -> Moments:
        units = np.maximum(self.units, other.units)
        first, second = self._in_units(units), other._in_units(units)
        share = second.present / np.maximum(first.present + second.present, 1)
        centres = first.centres + share * (second.centres - first.centres)
        first, second = first._about(centres), second._about(centres)
        return Moments(
            self.rows + other.rows,
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
            units,
            centres,
            first.dd + second.dd,
            first.dp + second.dp,
            first.pp + second.pp,
        )

    @property
    def present(self) -> Array:
        """How many finite values each column has."""
        return _diagonal(self.pp)

    @property
    def varies(self) -> NDArray[np.bool_]:
        return self.highs > self.lows

    @property
    def means(self) -> Array:
        return self._centred().centres * self.units

    @property
    def sds(self) -> Array:
        """Population standard deviations, after imputation."""
        variances = np.maximum(_diagonal(self._centred().dd), 0) / self.rows
        return np.where(self.varies, np.sqrt(variances) * self.units, 0.0)

    def correlations(self) -> Array | None:
        """Zero for a constant column. None if the table is too wide to have kept them."""
        if len(self.dd) > 1:
            return None
        (products,) = self._centred().dd
        norms = np.sqrt(np.maximum(products.diagonal(), 0))
        inverse = np.divide(1, norms, out=np.zeros_like(norms), where=self.varies & (norms > 0))
        return np.asarray(products * inverse * inverse[:, None])

    def _centred(self) -> Moments:
        return self._about(self.centres + _diagonal(self.dp) / np.maximum(self.present, 1))

    def _in_units(self, units: Array) -> Moments:
        ratios = self.units / units
        down = self._down(ratios)
        return replace(
            self,
            units=units,
            centres=self.centres * ratios,
            dd=self.dd * down * down.mT,
            dp=self.dp * down,
        )

    def _about(self, centres: Array) -> Moments:
        shift = self._down(self.centres - centres)
        cross = self.dp * shift.mT
        return replace(
            self,
            centres=centres,
            dd=self.dd + cross + cross.mT + shift * self.pp * shift.mT,
            dp=self.dp + shift * self.pp,
        )

    def _down(self, values: Array) -> Array:
        """One value a column, shaped to run down each block."""
        return values.reshape(*self.dd.shape[:2], 1)


def _diagonal(blocks: Array) -> Array:
    return blocks.diagonal(axis1=1, axis2=2).ravel()


def _describe(column: NDArray[np.floating]) -> tuple[float, float, float, float, int]:
    """Low, high, unit, centre and count of the finite values."""
    low, high = float(column.min()), float(column.max())
    if not math.isfinite(low) or not math.isfinite(high):
        column = column[np.isfinite(column)]
        low, high = float(column.min(initial=np.inf)), float(column.max(initial=-np.inf))
    largest = max(abs(low), abs(high), 1e-300) if len(column) else 1e-300
    unit = math.ldexp(1, math.frexp(largest)[1] - 1)
    glimpse = column[:: len(column) // 256 + 1].astype(np.float64) / unit
    return low, high, unit, float(glimpse.mean()) if len(column) else 0.0, len(column)


@kernel
def _deviations(values: NDArray[np.floating], factor: float, centre: float, out: Array) -> float:
    """Fill `out` with values * factor - centre, or 0 where missing, and return their sum."""
    total = 0.0
    for row in range(len(values)):
        value = np.float64(values[row])
        out[row] = value * factor - centre if abs(value) < np.inf else 0.0
    for row in range(len(values)):
        total += out[row]
    return total
