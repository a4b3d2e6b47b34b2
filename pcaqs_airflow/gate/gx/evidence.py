"""The one GX metric behind all our expectations: the sample, examined against a reference."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import pyarrow as pa
from great_expectations.execution_engine import PandasExecutionEngine
from great_expectations.expectations.metrics.metric_provider import metric_value
from great_expectations.expectations.metrics.table_metric_provider import TableMetricProvider

from pcaqs_airflow.core.fidelity.repeats import Repeats
from pcaqs_airflow.engines import ThreadEngine
from pcaqs_airflow.gate.examination import Examination, examine
from pcaqs_airflow.gate.reference import Reference, load
from pcaqs_airflow.gate.report.model import Drift
from pcaqs_airflow.io.table import MemoryTable
from pcaqs_airflow.storage import Connections, locate

T = TypeVar("T")


@dataclass(frozen=True)
class Evidence:
    """`drift` is known ahead only in a pipeline run, and `repeats` only in `compare`."""

    examination: Examination
    drift: Drift | None = None
    repeats: Repeats | None = None


_streamed: ContextVar[tuple[str, Evidence] | None] = ContextVar("streamed", default=None)


@contextmanager
def streamed(reference_uri: str, evidence: Evidence) -> Iterator[None]:
    """Answer for `reference_uri` from a sample that was streamed, and so is in no batch."""
    token = _streamed.set((reference_uri, evidence))
    try:
        yield
    finally:
        _streamed.reset(token)


class SampleEvidence(TableMetricProvider):
    metric_name = "table.pcaqs_evidence"
    value_keys = ("reference_uri", "weight_column")

    connections: ClassVar[Connections]
    """Set by the layer that knows where connections are kept."""

    @metric_value(engine=PandasExecutionEngine)
    def _pandas(
        cls,
        execution_engine: PandasExecutionEngine,
        metric_domain_kwargs: dict[str, Any],
        metric_value_kwargs: dict[str, Any],
        **_: Any,
    ) -> Evidence:
        uri = metric_value_kwargs["reference_uri"]
        if (known := _streamed.get()) and known[0] == uri:
            return known[1]
        reference = load(locate(uri, SampleEvidence.connections), Reference)
        frame = execution_engine.get_domain_records(metric_domain_kwargs)
        # An index counts only where it stands for one of the source's columns.
        indexed = not set(frame.index.names).isdisjoint(reference.encoding.names)
        sample = MemoryTable(pa.Table.from_pandas(frame, preserve_index=indexed))
        weight_column = metric_value_kwargs.get("weight_column") or "sample_weight"
        return Evidence(examine(reference, sample, ThreadEngine(), weight_column))
