"""Splits that are decided before anything is drawn, so that no row can leak between them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.randomness import mix, stream, uniforms
from pcaqs_airflow.io.hashing import hash_rows
from pcaqs_airflow.io.table import Chunk
from pcaqs_airflow.sampling.working_columns import ENTITY, SPLIT

_SALT = np.uint64(0x5B117)  # Changing it would move every user's rows to other splits.


def split_names(config: SamplingConfig) -> list[str]:
    """The splits as they are numbered: by name, so that the order of the option does not matter."""
    return sorted(config.splits or {})


def split_shares(config: SamplingConfig) -> NDArray[np.float64]:
    """Each split's share. Without splits, the sample is the only one."""
    shares = np.array([share for _, share in sorted((config.splits or {"": 1}).items())])
    return shares / shares.sum()


def training_split(config: SamplingConfig) -> int:
    """The largest split is for training. Of several such, it is the one that was named first."""
    splits = config.splits or {}
    return split_names(config).index(max(splits, key=splits.__getitem__)) if splits else 0


def fixed_splits(chunk: Chunk, config: SamplingConfig) -> NDArray[np.uint8]:
    """Each row's split, or 0 for all if the splits are made after the draw."""
    data = chunk.data
    if SPLIT in data.schema.names:
        return data[SPLIT].to_numpy()
    if not config.has_fixed_splits:
        return np.zeros(len(data), np.uint8)
    if ENTITY in data.schema.names:
        draws = uniforms(mix(data[ENTITY].to_numpy() ^ _SALT))
    elif names := config.entity_columns or config.key:
        draws = uniforms(mix(hash_rows(data, names, 0) ^ _SALT))
    else:
        rng = stream(config.seed, "splits", chunk.index)
        draws = (rng.permutation(len(data)) + rng.random()) / len(data)
    return np.searchsorted(np.cumsum(split_shares(config))[:-1], draws, "right").astype(np.uint8)


def is_training(chunk: Chunk, config: SamplingConfig) -> NDArray[np.bool_]:
    """Whether anything that steers the sample may be fitted on each row.

    With a target, the labels of the evaluation splits must not influence the training rows.
    """
    if not (config.target and config.splits):
        return np.ones(len(chunk.data), np.bool_)
    return fixed_splits(chunk, config) == training_split(config)
