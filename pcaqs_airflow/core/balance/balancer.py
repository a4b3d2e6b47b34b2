"""What is learnt once from the pilot: where rows lie, and which columns act as groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.effort import table_effort
from pcaqs_airflow.core.balance.geometry import LEADING, Geometry, bin_numbers, fit_geometry
from pcaqs_airflow.core.balance.gradients import Guides, fit_guides
from pcaqs_airflow.core.balance.target import Target
from pcaqs_airflow.core.features import Features

_MOST_GROUP_VALUES = 125  # A number column with more distinct values does not act as a group.
_FEW_VALUES = 16  # The counts of so few values already decide the column's mean.
_FIT_VALUES = 2**19  # This many values are enough to place quantiles and scales.
_FEWEST_FIT_ROWS = 1024


@dataclass(frozen=True)
class Balancer:
    """What all chunks of a table share. It affects the balance, and never a row's probability.

    Attributes:
        discrete: The number columns that have few enough values to act as groups.
        value_edges: For each of those, the edges that part its values and its nulls.
        measures: The number columns whose means are balanced inside groups.
        nullable: The number columns that have nulls.
        calendar_parts: The category columns that are parts of a date, such as its weekday.
        guides: Models of the target, whose gradients are balanced too.
        table_rows: How many rows all chunks have together. It sets the effort.
        oversampling: How many rows this step keeps for each row of the final sample. The more it
            keeps, the less its balance matters, and the less work it gets.
    """

    geometry: Geometry
    discrete: NDArray[np.intp]
    value_edges: list[NDArray[np.float32]]
    measures: NDArray[np.intp]
    nullable: NDArray[np.intp]
    calendar_parts: tuple[int, ...]
    guides: Guides | None
    table_rows: int
    oversampling: float = 1

    def effort(self, features: Features) -> float:
        """The work to spend for each row of input."""
        columns = len(features.numbers) + len(features.codes) + len(self.nullable)
        return table_effort(self.table_rows, max(columns, LEADING))

    def for_survivors(self, rows: int, oversampling: float = 1) -> Balancer:
        """The balancer for one step of thinning, which starts from `rows` rows in all chunks."""
        return replace(self, table_rows=rows, oversampling=oversampling)

    def group_codes(self, features: Features) -> NDArray[np.uint8]:
        """(groups, rows) The codes of the categories, then those of the discrete numbers."""
        columns = zip(self.discrete, self.value_edges, strict=True)
        binned = [bin_numbers(features.numbers[c : c + 1], edges[None]) for c, edges in columns]
        return np.concatenate([features.codes, *binned])


def fit_balancer(
    pilot: Features,
    table_rows: int,
    rng: np.random.Generator,
    *,
    calendar_parts: Sequence[int] = (),
    target: Target | None = None,
) -> Balancer:
    """Fit to `pilot`, which has at least one of a table's `table_rows` rows, in source order."""
    fit_rows = max(_FEWEST_FIT_ROWS, _FIT_VALUES // max(len(pilot.numbers), LEADING))
    numbers = pilot.numbers.take(np.sort(rng.permutation(len(pilot))[:fit_rows]), axis=1)
    values = [np.unique(column[~np.isnan(column)]) for column in numbers]
    distinct = np.array([len(column) for column in values], int)
    discrete = np.flatnonzero(distinct <= min(_MOST_GROUP_VALUES, numbers.shape[1] // 4))
    return Balancer(
        geometry=fit_geometry(numbers, rng),
        discrete=discrete,
        # A null is above no edge, so its code is 0. A new value joins the next larger one.
        value_edges=[np.r_[np.float32(-np.inf), values[column]] for column in discrete],
        measures=np.flatnonzero(distinct > _FEW_VALUES),
        nullable=np.flatnonzero(np.isnan(pilot.numbers).any(axis=1)),
        calendar_parts=tuple(calendar_parts),
        guides=target and fit_guides(pilot, target, rng),
        table_rows=table_rows,
    )
