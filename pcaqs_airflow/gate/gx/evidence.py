"""The GX metric that our expectations share in a user's suite: the batch, examined once."""

from __future__ import annotations

from typing import Any, ClassVar

import pyarrow as pa
from great_expectations.execution_engine import PandasExecutionEngine
from great_expectations.expectations.metrics.metric_provider import metric_value
from great_expectations.expectations.metrics.table_metric_provider import TableMetricProvider

from pcaqs_airflow.engines import ThreadEngine
from pcaqs_airflow.gate.examination import Examination, examine
from pcaqs_airflow.gate.reference import Reference, load
from pcaqs_airflow.io.table import MemoryTable
from pcaqs_airflow.storage import Connections, locate


class SampleEvidence(TableMetricProvider):
    """Examines a pandas batch against the reference at `reference_uri`."""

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
    ) -> Examination:
        place = locate(metric_value_kwargs["reference_uri"], SampleEvidence.connections)
        reference = load(place, Reference)
        frame = execution_engine.get_domain_records(metric_domain_kwargs)
        # An index counts only where it stands for one of the source's columns.
        indexed = not set(frame.index.names).isdisjoint(reference.encoding.names)
        sample = MemoryTable(pa.Table.from_pandas(frame, preserve_index=indexed))
        weight_column = metric_value_kwargs.get("weight_column") or "sample_weight"
        return examine(reference, sample, ThreadEngine(), weight_column)
