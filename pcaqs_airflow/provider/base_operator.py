"""How every operator here fails and stops."""

from __future__ import annotations

import signal
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSkipException
from airflow.providers.common.compat.sdk import redact as masked
from airflow.sdk import BaseOperator

from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.watchdog import exit_if_stuck_after

if TYPE_CHECKING:
    from airflow.sdk import Context


class PcaqsOperator(BaseOperator):
    """A permanent failure fails the task at once. Airflow retries any other failure."""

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
        """Do the task's work, and return its XCom."""
        raise NotImplementedError

    def execute(self, context: Context) -> dict[str, Any]:
        failure: Exception
        self._working = True
        stops = [signal.SIGTERM, *([signal.SIGALRM] if self.execution_timeout else [])]
        try:
            with exit_if_stuck_after(stops):
                return self.work(context)
        except PcaqsError as error:
            failure = AirflowFailException(redact(str(error)))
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
        raise failure  # Raised outside `except`, so that the log omits the unmasked exception.

    def on_kill(self) -> None:
        """Airflow's SIGTERM handler only calls this, and the work would go on if it returned."""
        if self._working:
            raise SystemExit(128 + signal.SIGTERM)
