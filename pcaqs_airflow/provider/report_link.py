"""The validate task's link to its report."""

from __future__ import annotations

from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from airflow.providers.common.compat.sdk import conf
from airflow.sdk import BaseOperatorLink

URL_PREFIX = "/pcaqs"
ROUTE = "/reports/{dag_id}"
# Regions tell the passes of a loop apart. Older versions of Airflow have neither.
_COORDINATES = ("run_id", "task_id", "map_index", "try_number", "region_id", "region_index")


class ReportLink(BaseOperatorLink):
    """The run's reference rides in the fragment, which no request carries.

    The server reads it from the stored link, as that is the one XCom that Airflow keeps in its
    own database whatever the XCom backend.
    """

    name = "Sample report"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        reference = getattr(operator, "judged_run", None)
        if not reference:
            return ""
        path = ROUTE.format(dag_id=quote(ti_key.dag_id))
        task = {name: getattr(ti_key, name, None) for name in _COORDINATES}
        query = urlencode({name: value for name, value in task.items() if value is not None})
        base = conf.get("api", "base_url", fallback=None) or ""
        return f"{base.rstrip('/')}{URL_PREFIX}{path}?{query}#{urlencode(reference)}"


def reference_in(link: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(link).fragment))
