"""A report in few enough bytes for an XCom, an asset event or an error message."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, TypeVar

from pcaqs_airflow.gate.report.model import Report, figure

T = TypeVar("T")

_HEADLINE_METRICS = ("kl", "energy", "mmd")
_ASSERTION_BYTES, _REASON_BYTES, _ACCEPTED_BYTES = 1700, 1100, 450
_REASONS_IN_ERROR = 6


def facts_of(report: Report, page: str) -> dict[str, Any]:
    """Failed assertions come first, so the cap drops those that passed."""
    assertions = (
        {"name": _cut(a.name, 80), "success": a.success, "column": a.column and _cut(a.column, 80)}
        for a in sorted(report.assertions, key=lambda assertion: assertion.success)
    )
    changes = report.drift.changes if report.drift else []
    return {
        "passed": report.passed,
        "rows": report.rows,
        "source_rows": report.source_rows,
        "metrics": {
            name: {key: getattr(metric, key, None) for key in ("value", "limit", "gain")}
            for name, metric in ((name, report.metrics.get(name)) for name in _HEADLINE_METRICS)
        },
        "assertions": _fitting(assertions, _ASSERTION_BYTES),
        "reasons": _fitting((_cut(reason, 400) for reason in report.reasons), _REASON_BYTES),
        "accepted": _fitting((_cut(change, 200) for change in report.accepted), _ACCEPTED_BYTES),
        "changes": _fitting((_cut(change, 200) for change in changes), _ACCEPTED_BYTES),
        "query_gains": {kind: float(figure(gain)) for kind, gain in report.query_gains.items()},
        "report": page,
    }


def refusal(report: Report, page: str) -> str:
    """The message of GateRefusedError."""
    reasons = [f"  - {reason}" for reason in report.reasons[:_REASONS_IN_ERROR]]
    if more := len(report.reasons) - len(reasons):
        reasons.append(f"  - and {more} more")
    return "\n".join([report.verdict, *reasons, f"Nothing was published. The report is {page}"])


def _cut(text: str, most_bytes: int) -> str:
    kept = text[:most_bytes]
    while len(json.dumps(kept)) > most_bytes:
        kept = kept[:-1]
    return text if kept == text else f"{kept}..."


def _fitting(items: Iterable[T], most_bytes: int) -> list[T]:
    kept: list[T] = []
    for item in items:
        if len(json.dumps([*kept, item])) > most_bytes:
            break
        kept.append(item)
    return kept
