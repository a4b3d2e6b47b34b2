"""The columns of the sample that the user's expectations read, as a pandas frame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd
import pyarrow as pa
from great_expectations.expectations.expectation import Expectation

from pcaqs_airflow.config import RunConfig
from pcaqs_airflow.engines.spark_limit import check_driver_can_take
from pcaqs_airflow.gate.gx.expectations import SampleExpectation
from pcaqs_airflow.io.encoding import is_number, is_text, plain
from pcaqs_airflow.io.table import Table, row_count

_NAMES_ONLY = (
    "expect_column_to_exist",
    "expect_table_column_count_to_",
    "expect_table_columns_to_match_",
    "expect_table_row_count_to_",
)
# These raise on pandas' nullable integers, so their columns are left as floats.
_NEED_FLOATS = ("expect_column_pair_", "expect_multicolumn_", "expect_column_kl_")
_COLUMN_ARGUMENTS = ("column", "column_A", "column_B", "column_list")


def needed_frame(
    expectations: Sequence[Expectation], sample: Table, run: RunConfig
) -> pd.DataFrame:
    """Every row of the columns that `expectations` read."""
    names, wanted, floats = sample.schema.names, set(), set()
    for expectation in expectations:
        wanted |= _needs(expectation, names)
        if expectation.expectation_type.startswith(_NEED_FLOATS):
            floats.update(named_columns(expectation.configuration.kwargs))
    read = [name for name in names if name in wanted]
    remedy = "Name fewer columns in it, or check the published table instead."
    check_driver_can_take(run, row_count(sample), len(read), "The suite", remedy)
    columns = {}
    if read:
        pieces = [chunk.data for shard in sample.shards(read) for chunk in shard]
        data = pa.concat_tables(pieces) if pieces else pa.Table.from_batches([], sample.schema)
        columns = {name: _series(data[name], name not in floats) for name in read}
    if any(expectation.expectation_type.startswith(_NAMES_ONLY) for expectation in expectations):
        blank = pd.Series(pd.arrays.ArrowExtensionArray(pa.nulls(row_count(sample))))
        columns = {name: columns.get(name, blank) for name in names}
    return pd.DataFrame(columns, copy=False)


def named_columns(arguments: Mapping[str, Any]) -> list[str]:
    """The columns that an expectation's arguments make it about."""
    found = [arguments[key] for key in _COLUMN_ARGUMENTS if arguments.get(key) is not None]
    return [name for entry in found for name in ([entry] if isinstance(entry, str) else entry)]


def _series(column: pa.ChunkedArray, nullable: bool) -> pd.Series:
    """In types that GX can compute with, and that equal the numbers written in a suite."""
    if pa.types.is_decimal(column.type) or (is_number(column.type) and is_text(column.type)):
        # Through text, since Arrow's own cast may miss the nearest float.
        text = plain(column).cast(pa.string())
        column = text.cast(pa.float64())
        with suppress(pa.ArrowInvalid):
            column = text.cast(pa.int64())
    if nullable and column.null_count and pa.types.is_integer(column.type):
        kind = str(column.type).replace("u", "U").replace("i", "I")
        return column.to_pandas(types_mapper=lambda _: pd.api.types.pandas_dtype(kind))
    return column.to_pandas(date_as_object=False)


def _needs(expectation: Expectation, names: Sequence[str]) -> set[str]:
    arguments = expectation.configuration.kwargs
    needs = set(named_columns(arguments))
    if expectation.expectation_type.startswith(_NAMES_ONLY):
        needs = set()
    elif not needs or isinstance(expectation, SampleExpectation):
        return set(names)
    # A condition can be any pandas expression, so take each column whose name occurs in it.
    texts = list(_texts(arguments.get("row_condition")))
    return needs | {name for name in names if any(name in text for text in texts)}


def _texts(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _texts(item)
