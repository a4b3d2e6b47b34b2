"""The user's own expectations, and the columns of the sample that they need."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
from great_expectations.exceptions import GreatExpectationsError
from great_expectations.expectations.expectation import Expectation
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
from great_expectations.expectations.registry import list_registered_expectation_implementations

from pcaqs_airflow.engines.spark_limit import check_driver_can_take
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.gate.expectations import SampleExpectation
from pcaqs_airflow.gate.suite_file import suite_entries
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections
from pcaqs_airflow.tables.table import Table, row_count

_NAMES_ONLY = (
    "expect_column_to_exist",
    "expect_table_column_count_to_",
    "expect_table_columns_to_match_",
    "expect_table_row_count_to_",
)
_COLUMN_ARGUMENTS = ("column", "column_A", "column_B", "column_list")
_DESCRIPTIVE_KEYS = ("meta", "notes", "description", "severity")


def user_expectations(settings: Settings, connections: Connections) -> list[Expectation]:
    """GX drops what it cannot load, so each is built here, or refused."""
    entries = suite_entries(settings, connections)
    return [_build(entry, place) for place, entry in enumerate(entries, start=1)]


def needed_frame(
    expectations: Sequence[Expectation], sample: Table, settings: Settings
) -> pd.DataFrame:
    """Every row of the columns that `expectations` read."""
    names, wanted = sample.schema.names, set()
    for expectation in expectations:
        wanted |= _needs(expectation, names)
    read = [name for name in names if name in wanted]
    remedy = "Name fewer columns in it, or check the published table instead."
    check_driver_can_take(settings, row_count(sample), len(read), "The suite", remedy)
    columns = {}
    if read:
        pieces = [chunk.data for shard in sample.shards(read) for chunk in shard]
        data = pa.concat_tables(pieces) if pieces else pa.Table.from_batches([], sample.schema)
        columns = {name: data[name].to_pandas() for name in read}
    if any(expectation.expectation_type.startswith(_NAMES_ONLY) for expectation in expectations):
        blank = pd.Series(pd.arrays.ArrowExtensionArray(pa.nulls(row_count(sample))))
        columns = {name: columns.get(name, blank) for name in names}
    return pd.DataFrame(columns, copy=False)


def named_columns(arguments: Mapping[str, Any]) -> list[str]:
    """The columns that an expectation's arguments make it about."""
    found = [arguments[key] for key in _COLUMN_ARGUMENTS if arguments.get(key) is not None]
    return [name for entry in found for name in ([entry] if isinstance(entry, str) else entry)]


def _needs(expectation: Expectation, names: Sequence[str]) -> set[str]:
    arguments = expectation.configuration.to_json_dict()["kwargs"]
    assert isinstance(arguments, dict)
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


def _build(entry: Any, place: int) -> Expectation:
    kind = entry.get("type", entry.get("expectation_type")) if isinstance(entry, dict) else None
    known = list_registered_expectation_implementations()
    if kind not in known:
        close = difflib.get_close_matches(str(kind), known, n=1)
        remedy = f"Did you mean {close[0]!r}? " if close else ""
        raise SettingsError(
            f"Expectation {place} of the suite has the unknown type {kind!r}. {remedy}"
            "A custom expectation must be imported before the gate runs."
        )
    described = {key: entry[key] for key in _DESCRIPTIVE_KEYS if entry.get(key)}
    try:
        arguments = {key: v for key, v in entry.get("kwargs", {}).items() if key != "batch_id"}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return ExpectationConfiguration(str(kind), arguments, **described).to_domain_obj()
    except (GreatExpectationsError, ValueError, TypeError, AttributeError) as error:
        cause = " ".join(str(error).split())
        raise SettingsError(f"Expectation {place} ({kind}) is not valid: {cause}") from None
