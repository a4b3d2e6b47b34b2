"""What chance could have done: the units that were drawn, and their probabilities."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.design import Pilot
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.randomness import stream

FALSE_ALARM_RATE = 1e-4
"""What each calibrated metric may refuse of random samples, over all its columns."""

_LARGEST_FRACTION = 0.999  # Leaves room for rounding when the sample is the whole source.


@dataclass(frozen=True)
class Units:
    """Some units (rows or entities) that stand for all those of the source.

    Attributes:
        unit_of_row: (rows,) Each row's unit, numbered from 0 without gaps.
        shares: (rows,) The share of the source that each row accounts for in its unit.
        copies: (units,) How many of the source's units each stands for.
        probabilities: (units,) The chance that each had of being sampled.
        row_share: One over the source's rows.
        large_entities: The shares of entities that are larger than any here.
        simple: The sample is plain rows, each as likely as any other.
    """

    features: Features
    unit_of_row: NDArray[np.int64]
    shares: NDArray[np.float64]
    copies: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    row_share: float
    large_entities: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    simple: bool = False

    @classmethod
    def of_rows(
        cls,
        features: Features,
        source_rows: int,
        probabilities: float | NDArray[np.float64],
        weights: NDArray[np.float64] | None = None,
    ) -> Units:
        """`features` is a uniform draw from the source, or is made so by `weights`."""
        rows = len(features)
        copies = np.ones(rows) if weights is None else weights
        return cls(
            features,
            np.arange(rows),
            np.full(rows, 1 / source_rows),
            copies * (source_rows / copies.sum()),
            np.minimum(np.broadcast_to(probabilities, rows), 1.0),
            1 / source_rows,
            simple=np.ndim(probabilities) == 0,
        )

    @classmethod
    def of_entities(
        cls,
        pilot: Pilot,
        source_rows: int,
        probabilities: float | NDArray[np.float64],
        largest: NDArray[np.int64] | None = None,
    ) -> Units:
        """`probabilities` is that of all entities, or that of each pilot row's entity.

        `largest` has the row counts of the source's largest entities, if they are known.
        """
        assert pilot.entities is not None
        _, firsts, units = np.unique(pilot.entities, return_index=True, return_inverse=True)
        weights = np.ones(len(units)) if pilot.weights is None else pilot.weights
        sizes = np.bincount(units, weights)
        large_entities = np.empty(0) if largest is None else largest[largest > sizes.max() + 0.5]
        return cls(
            pilot.features,
            units,
            weights / source_rows,
            np.full(len(sizes), max((source_rows - large_entities.sum()) / sizes.sum(), 1.0)),
            np.minimum(np.broadcast_to(probabilities, len(units))[firsts], 1.0),
            1 / source_rows,
            large_entities / source_rows,
        )

    @property
    def sizes(self) -> NDArray[np.float64]:
        """(units,) Each one's share of the source."""
        return np.bincount(self.unit_of_row, self.shares).astype(np.float64)

    @property
    def fraction(self) -> float:
        """The sampling fraction for the finite-population correction: the least of any unit."""
        return min(float(self.probabilities.min()), _LARGEST_FRACTION)

    @property
    def largest_jump(self) -> float:
        """The most that drawing one unit adds to a share of the sample."""
        unseen = self.large_entities.max(initial=0) / self.probabilities.min()
        return float(max((self.sizes / self.probabilities).max(), unseen))

    @property
    def thinning(self) -> NDArray[np.float64]:
        """(rows,) The variance that each adds by standing for other rows of its entity."""
        pulls = (self.copies / self.probabilities)[self.unit_of_row]
        return pulls * self.shares * (self.shares - self.row_share)

    @property
    def least_variance(self) -> float:
        """That of a mean over that of one row, if the rows were drawn singly, at the best rate."""
        return self.row_share / float(self.probabilities.max())

    @property
    def effective_units(self) -> float:
        """Kish's size: the equally weighted units that would carry as much information."""
        unseen = np.square(self.large_entities).sum() / self.fraction
        return float(1 / (self.copies @ (self.sizes**2 / self.probabilities) + unseen))

    def thin(self, count: int, interest: NDArray[np.floating] | float = 1.0) -> Units:
        """Keep about `count` units, favouring those that would move a sample most."""
        if len(self.copies) <= count:
            return self
        mass = self.copies * self.sizes
        pull = mass * np.bincount(self.unit_of_row, self.shares * interest) / self.probabilities
        chances = mass / mass.sum() + (pull / pull.sum() if pull.any() else mass / mass.sum())
        chances = np.minimum(chances * count / 2, 1)
        kept = stream(0, "gate units").random(len(chances)) < chances
        rows = np.flatnonzero(kept[self.unit_of_row])
        return replace(
            self,
            features=self.features.take(rows),
            unit_of_row=(np.cumsum(kept) - 1)[self.unit_of_row[rows]],
            shares=self.shares[rows],
            copies=(self.copies / chances)[kept],
            probabilities=self.probabilities[kept],
        )
