"""The probability that each class has had so far, which its new rows must get too."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.randomness import Hashes
from pcaqs_airflow.io.hashing import look_up
from pcaqs_airflow.sampling.classes import Allocation, Classes, allocate, class_shares

Array = NDArray[np.float64]


@dataclass(frozen=True)
class ClassRates:
    """For each class's hash, in increasing order.

    Attributes:
        remainders: The part of a row that the class is still owed. It starts at random, so each
            row's probability is exact, and the size never strays by more than one row.
    """

    hashes: Hashes
    probabilities: Array
    remainders: Array

    @classmethod
    def for_classes(
        cls,
        earlier: ClassRates | None,
        present: Classes,
        config: SamplingConfig,
        rng: np.random.Generator,
    ) -> ClassRates:
        """The rates of the `present` classes. One that is new gets what the options give it now."""
        probabilities, remainders = np.full((2, len(present.hashes)), np.nan)
        if earlier:
            places, known = look_up(earlier.hashes, present.hashes)
            probabilities[known] = earlier.probabilities[places[known]]
            remainders[known] = earlier.remainders[places[known]]
            if not config.has_class_rates:
                probabilities[:] = np.nanmax(earlier.probabilities)
        if (unset := np.isnan(probabilities) & (present.counts > 0)).any():
            shares = class_shares(present, config, rounded=False)
            probabilities[unset] = shares[unset] / present.counts[unset]
        # New classes pass one offset along, so that their total is exact as well.
        new = np.isnan(remainders) & (present.counts > 0)
        owed = (probabilities * present.counts)[new]
        remainders[new] = (rng.random() + np.cumsum(owed) - owed) % 1
        return cls(present.hashes, probabilities, remainders)

    def allocate(self, new: Classes) -> Allocation:
        """The quotas of the new rows."""
        return Allocation(
            np.floor(self._owed(new.counts)).astype(np.int64), np.nan_to_num(self.probabilities)
        )

    def after(self, new: Counts) -> ClassRates:
        """The rates once these new rows of each class have given their quotas."""
        return replace(self, remainders=np.where(new > 0, self._owed(new) % 1, self.remainders))

    def of(self, classes: Hashes) -> Array:
        """The probability of each of these classes."""
        return self.probabilities[np.searchsorted(self.hashes, classes)]

    def follow_size(self, config: SamplingConfig) -> bool:
        """Whether the probabilities must change with the table, to keep the size that was asked.

        That is so with `rows`, and after a table was too small to give even one row at its `rate`.
        """
        raised = np.nanmax(self.probabilities) > (config.rate or 1) * (1 + 1e-9)
        return bool(config.rows or (raised and not config.has_class_rates))

    def resized(
        self, present: Classes, held: Counts, config: SamplingConfig
    ) -> tuple[Counts, ClassRates]:
        """The rows that each class should have in place of those `held`, and the rates then."""
        counts = np.maximum(present.counts, 1)
        if self.follow_size(config) or not held.any():
            shares = class_shares(present, config, rounded=False)
            probabilities = np.where(present.counts > 0, shares / counts, np.nan)
            return allocate(present, config).quotas, replace(self, probabilities=probabilities)
        wanted = np.maximum(held, np.minimum(present.counts, config.min_per_class or 0))
        probabilities = np.where(wanted > held, wanted / counts, self.probabilities)
        return wanted, replace(self, probabilities=probabilities)

    def _owed(self, new: Counts) -> Array:
        return np.nan_to_num(self.probabilities * new + self.remainders)
