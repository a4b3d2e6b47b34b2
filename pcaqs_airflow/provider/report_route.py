"""Serves a run's report to those who may read that DAG's logs."""

from __future__ import annotations

import inspect
import json
from contextlib import suppress
from typing import Annotated, Any
from uuid import UUID

from airflow.api_fastapi.core_api.security import DagAccessEntity, requires_access_dag
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException, Query
from fastapi.responses import HTMLResponse

from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.provider.report_link import ROUTE, ReportLink, reference_in
from pcaqs_airflow.provider.run_names import belongs_to
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.runs.folder import RunFolder
from pcaqs_airflow.storage import OBJECT_STORES, locate

# In any other scheme, such as http or sftp, a URI could send this server to a host of its choice.
_SERVED = ("/", *(f"{scheme}://" for scheme in OBJECT_STORES))
_HEADERS = {
    # The sandbox denies the page Airflow's origin, and so its cookies.
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

app = FastAPI(
    openapi_url=None, dependencies=[Depends(requires_access_dag("GET", DagAccessEntity.TASK_LOGS))]
)


@app.get(ROUTE)
def report(
    dag_id: str,
    run_id: Annotated[str, Query(min_length=1)],
    task_id: str,
    map_index: int = -1,
    try_number: int | None = None,
    region_id: UUID | None = None,
    region_index: int | None = None,
) -> HTMLResponse:
    link = _stored_link(
        dag_ids=dag_id,
        run_id=run_id,
        task_ids=task_id,
        map_indexes=map_index if region_index is None else region_index,
        try_number=try_number,
        region_id=region_id,
    )
    # Users can edit XComs, so the stored link is believed only if it names this DAG run's folder.
    reference = reference_in(link)
    workdir, name = reference.get("workdir", ""), reference.get("run", "")
    if not (workdir.startswith(_SERVED) and belongs_to(name, dag_id, run_id)):
        raise HTTPException(404, "This task has no report in a folder or an object store.")
    try:
        run = RunFolder(locate(workdir, AirflowConnections()), name)
        if manifest := run.manifest("validate"):
            page = run.store("validate").get_bytes(manifest.file("report.html"))
            return HTMLResponse(page, headers=_HEADERS)
        cause = "The run was pruned or cleared, or the API server cannot see the workdir."
    except (PcaqsError, OSError) as error:
        cause = str(error)
    raise HTTPException(404, redact(f"Cannot read the report in {workdir}/{name}. {cause}"))


def _stored_link(**filters: Any) -> str:
    known = inspect.signature(XComModel.get_many).parameters  # Airflow 3.1 keeps only the last try.
    given = {name: value for name, value in filters.items() if name in known and value is not None}
    query = XComModel.get_many(key=ReportLink().xcom_key, **given)
    with create_session() as session:
        stored = session.scalars(query.limit(1)).first()
        link = stored.value if stored else ""
    with suppress(ValueError, TypeError):  # Some versions of Airflow store it as JSON text.
        link = json.loads(link)
    return link if isinstance(link, str) else ""
