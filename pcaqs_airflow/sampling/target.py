"""What `target`, `importance` and `weights` change in a draw."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.balance import Balancer, fit_balancer
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.engines import single_threaded_blas
from pcaqs_airflow.io.table import Chunk
from pcaqs_airflow.sampling.profile import TableProfile
from pcaqs_airflow.sampling.splits import fixed_splits, split_shares, training_split
from pcaqs_airflow.sampling.weights import Sizes, column_sizes
from pcaqs_airflow.sampling.working_columns import SIZE


def fit_balancers(profile: TableProfile, config: SamplingConfig, rows: int) -> list[Balancer]:
    """A balancer for each split, for a table of `rows` rows."""
    pilot = profile.encoding.guides_of(profile.pilot.features)
    with single_threaded_blas():
        plain = fit_balancer(pilot, rows, stream(config.seed, "balancer"))
    return [plain] * len(split_shares(config))


def sizes_for(schema: pa.Schema, profile: TableProfile, config: SamplingConfig) -> Sizes | None:
    """What the probabilities are in proportion to, or None if they are equal."""
    if SIZE in schema.names:
        sizes = column_sizes(SIZE)
    elif config.weights:
        sizes = column_sizes(config.weights)
    else:
        return None
    if not (config.importance and config.splits):
        return sizes

    def only_for_training(chunk: Chunk) -> NDArray[np.float64]:
        return np.where(fixed_splits(chunk, config) == training_split(config), sizes.of(chunk), 1)

    return Sizes(sizes.columns, only_for_training)
