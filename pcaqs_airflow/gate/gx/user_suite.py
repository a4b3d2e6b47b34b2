"""The user's own expectations, built one by one, since GX drops what it cannot load."""

from __future__ import annotations

import re
import warnings
from typing import Any

from great_expectations.exceptions import GreatExpectationsError, SuiteParameterError
from great_expectations.expectations.expectation import Expectation
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
from great_expectations.expectations.registry import list_registered_expectation_implementations

from pcaqs_airflow.config import GateConfig
from pcaqs_airflow.errors import SettingsError, did_you_mean
from pcaqs_airflow.gate.suite_file import suite_entries
from pcaqs_airflow.storage import Connections

_DESCRIPTIVE_KEYS = ("meta", "notes", "description", "severity")
_KEYS = {
    *("type", "expectation_type", "kwargs", "suite_parameters", *_DESCRIPTIVE_KEYS),
    *("id", "ge_cloud_id", "expectation_context", "rendered_content", "success_on_last_run"),
}
_NEEDS_SQL = re.compile(
    r"expect_column_values_to_(not_)?match_like_pattern(_list)?|unexpected_rows_expectation"
    r"|expect_query_results_to_match_comparison|expect_table_row_count_to_equal_other_table"
)


def user_expectations(config: GateConfig, connections: Connections) -> list[Expectation]:
    """The expectations of the `suite` option."""
    entries = enumerate(suite_entries(config, connections), start=1)
    return [_build(entry, f"Expectation {place} of the suite") for place, entry in entries]


def _build(entry: Any, subject: str) -> Expectation:
    kind = _type_of(entry, subject)
    subject = f"{subject} ({kind})"
    if strays := sorted(entry.keys() - _KEYS):
        raise SettingsError(f'{subject} has the unknown key {strays[0]!r}. Put it in "kwargs".')
    described = {key: entry[key] for key in _DESCRIPTIVE_KEYS if entry.get(key)}
    try:
        arguments = {key: v for key, v in entry.get("kwargs", {}).items() if key != "batch_id"}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            configuration = ExpectationConfiguration(kind, arguments, **described)
            configuration.process_suite_parameters(entry.get("suite_parameters"))
            return configuration.to_domain_obj()
    except SuiteParameterError as error:
        raise SettingsError(
            f"{subject} has a parameter that cannot be filled: {str(error).rstrip('.')}. "
            'Write its value in place, or under the suite\'s "suite_parameters".'
        ) from None
    except (GreatExpectationsError, ValueError, TypeError, AttributeError) as error:
        raise SettingsError(f"{subject} is not valid: {' '.join(str(error).split())}") from None


def _type_of(entry: Any, subject: str) -> str:
    kind = entry.get("type", entry.get("expectation_type")) if isinstance(entry, dict) else None
    known = list_registered_expectation_implementations()
    if not isinstance(kind, str) or kind not in known:
        raise SettingsError(
            f"{subject} has the unknown type {kind!r}. A custom expectation must be imported "
            f"before the gate runs. {did_you_mean(str(kind), known)}".strip()
        )
    if _NEEDS_SQL.fullmatch(kind):
        raise SettingsError(
            f"{subject} ({kind}) needs a SQL database, and the gate checks the sample in pandas. "
            "Use a regex or a row condition, or run it on the published table."
        )
    return kind
