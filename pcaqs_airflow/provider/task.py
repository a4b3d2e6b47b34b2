"""How every operator here fails, stops and reports progress."""

from __future__ import annotations

import logging
import signal
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSkipException, conf
from airflow.providers.common.compat.sdk import redact as masked
from airflow.sdk import BaseOperator

from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.provider.connections import UnknownConnectionError
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.watchdog import exit_if_stuck_after

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)


class PcaqsOperator(BaseOperator):
    """A certain failure fails the task at once. Any other is left to Airflow's retries."""

    ui_color = "#d9ecf2"
    _working = False

    def render_template(
        self, content: Any, context: Context, jinja_env: Any = None, seen_oids: Any = None
    ) -> Any:
        if isinstance(content, Path) and not hasattr(content, "conn_id"):
            content = str(content)  # Airflow 3.1 would take its `resolve` for an XComArg's.
        if isinstance(content, str):
            tokens = (jinja_env or self.get_template_env()).lex(content)
            if all(kind == "data" for _, kind, _ in tokens):
                return content  # Native rendering would turn the text "1.50" into a number.
        return super().render_template(content, context, jinja_env, seen_oids)

    def work(self, context: Context) -> dict[str, Any]:
        raise NotImplementedError

    def execute(self, context: Context) -> dict[str, Any]:
        failure: Exception
        self._working = True
        stops = [signal.SIGTERM, *([signal.SIGALRM] if self.execution_timeout else [])]
        try:
            with exit_if_stuck_after(stops):
                return self.work(context)
        except PcaqsError as error:
            may_pass = isinstance(error, UnknownConnectionError) and _has_secrets_backend()
            failure = (LookupError if may_pass else AirflowFailException)(redact(str(error)))
        except AirflowSkipException:
            raise
        except Exception:
            # Airflow masks secrets in the log, but not in OpenLineage events or emails.
            trace = traceback.format_exc()
            if masked(trace) == trace:
                raise
            failure = RuntimeError(masked(trace))
        finally:
            self._working = False
        raise failure  # Out here, so that the first exception and its traceback are left behind.

    def on_kill(self) -> None:
        """Airflow's SIGTERM handler only calls this, and the work would go on if it returned."""
        if self._working:
            raise SystemExit(128 + signal.SIGTERM)


def _has_secrets_backend() -> bool:
    places = (("secrets", "backend"), ("workers", "secrets_backend"))
    return any(conf.get(*place, fallback=None) for place in places)


@dataclass
class ProgressLog:
    """Logs a line now and then, and none for a short scan."""

    every_seconds: float = 30
    logged_at: float = field(default_factory=time.monotonic)

    def __call__(self, label: str, done: int, total: int) -> None:
        if time.monotonic() - self.logged_at >= self.every_seconds:
            self.logged_at = time.monotonic()
            log.info("%s: %d%% done", label, 100 * done // total)
