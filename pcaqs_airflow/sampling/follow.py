"""Samples that still join: keep the rows whose key is in another published sample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.randomness import Hashes
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SettingsError, SourceError
from pcaqs_airflow.io.columns import check_columns
from pcaqs_airflow.io.encoding import is_text, number_arrays, plain, plain_type
from pcaqs_airflow.io.hashing import hash_rows, is_missing
from pcaqs_airflow.io.table import Chunk, Table, row_count
from pcaqs_airflow.sampling.entities import Chosen


@dataclass(frozen=True)
class Followed:
    """The keys of the followed sample. If it is `weighted`, its weights pass to their rows."""

    chosen: Chosen
    weighted: bool


def read_followed(
    sample: Table, source: pa.Schema, config: SamplingConfig, engine: Engine
) -> Followed:
    """Read the keys of `sample`, as the types that they have in `source`."""
    pairs = config.follow_on or {}
    check_columns("follow_on, for the followed sample,", pairs.values(), sample.schema.names)
    if not row_count(sample):
        raise SourceError("The followed sample has no rows. Publish it first.")
    if config.weight_column and config.weight_column not in sample.schema.names:
        raise SettingsError(
            f"weight_column={config.weight_column!r} is not a column of the followed sample, whose "
            "weights it must name. Correct the name, or leave it out."
        )
    weights = [config.weights_name] if config.weights_name in sample.schema.names else []

    def read(chunk: Chunk) -> tuple[Hashes, np.ndarray]:
        keys = followed_keys(chunk.data, source, pairs)
        present = ~np.any([is_missing(column) for column in keys.columns], axis=0)  # As in a join.
        values = (
            next(number_arrays(chunk.data, [(weights[0], None)])) if weights else np.ones(len(keys))
        )
        return hash_rows(keys, list(pairs), 0)[present], values[present].astype(np.float64)

    shards = sample.shards(list({*pairs.values(), *weights}))
    hashes, values = map(np.concatenate, zip(*engine.map(read, shards, "Following"), strict=True))
    distinct, first = np.unique(hashes, return_index=True)
    return Followed(Chosen(distinct, values[first]), bool(weights))


def followed_keys(data: pa.Table, source: pa.Schema, pairs: Mapping[str, str]) -> pa.Table:
    """The key columns of the followed sample's `data`, with the source's names and types."""
    columns = {}
    for ours, its in pairs.items():
        column, kind = plain(data[its]), plain_type(source.field(ours).type)
        try:
            if is_text(column.type) != is_text(kind):
                raise pa.ArrowTypeError
            columns[ours] = column if is_text(kind) else column.cast(kind)
        except pa.ArrowException:
            raise SettingsError(
                f"follow_on joins {ours!r}, whose type is {kind}, to the followed sample's "
                f"{its!r}, "
                f"whose type is {column.type}. Give them the same type, for example in a query."
            ) from None
    return pa.table(columns)
