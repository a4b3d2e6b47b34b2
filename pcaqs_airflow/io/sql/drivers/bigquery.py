"""BigQuery, through the hook's client. Its DB-API cursor returns dates and numerics as text."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pcaqs_airflow.io.driver_errors import is_named
from pcaqs_airflow.io.sql.drivers.dbapi import ArrowDriver, ResultColumn

log = logging.getLogger(__name__)

_REFUSALS = (400, 401, 403, 404, 409)
_TRANSIENT_REASONS = {"rateLimitExceeded", "jobRateLimitExceeded", "backendError", "internalError"}


class BigQueryDriver(ArrowDriver):
    """Always speaks GoogleSQL, although the hook's default is the legacy dialect."""

    def _connect(self, hook: Any) -> Any:
        self._hook = hook
        return hook.get_client(project_id=hook.project_id, location=hook.location)

    def _rows(self, query: str) -> Any:
        from google.cloud.bigquery import QueryJobConfig

        config = QueryJobConfig(use_legacy_sql=False, labels=self._hook.labels or {})
        return self.connection.query(query, config).result()

    def run(self, statement: str) -> None:
        """Run a statement that has no result."""
        self._rows(statement)

    def describe(self, query: str) -> list[ResultColumn]:
        """The columns of `query`. No row is read, and nothing is billed."""
        empty = self._rows(f"SELECT * FROM (\n{query}\n) described LIMIT 0")
        schema = empty.to_arrow(create_bqstorage_client=False).schema
        return [ResultColumn(field.name, field.type) for field in schema]

    def _arrow(self, query: str) -> Iterator[pa.Table]:
        from google.cloud.bigquery_storage import BigQueryReadClient

        storage = BigQueryReadClient(credentials=self._hook.get_credentials())
        batches = self._rows(query).to_arrow_iterable(storage, max_queue_size=2)
        try:
            first = next(batches, None)
        except Exception as error:
            if not is_named(error, "PermissionDenied", "NotFound"):
                raise
            log.warning(
                "BigQuery's Storage API refused, so rows are fetched more slowly. "
                "It needs the role bigquery.readSessionUser."
            )
            batches = self._rows(query).to_arrow_iterable()
            first = next(batches, None)
        if first is not None:
            yield pa.table(first)
        yield from map(pa.table, batches)

    @staticmethod
    def is_permanent(error: Exception) -> bool:
        """Decided by the HTTP status, and by the reason that BigQuery gives."""
        details = getattr(error, "errors", None) or ()
        reasons = {detail.get("reason") for detail in details if isinstance(detail, dict)}
        return getattr(error, "code", None) in _REFUSALS and not reasons & _TRANSIENT_REASONS
