"""Logs, progress and errors on standard error, which leaves standard output to the result."""

from __future__ import annotations

import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from pcaqs_airflow.errors import GateRefusedError, PcaqsError
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.watchdog import exit_if_stuck_after

if TYPE_CHECKING:
    from pcaqs_airflow.engines import Progress


@contextmanager
def session(as_json: bool, quiet: bool) -> Iterator[Progress | None]:
    """Run a command's body, and turn a failure into one message and an exit code."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        # Libraries, Airflow among them, log to standard output.
        with redirect_stdout(sys.stderr), log_to_standard_error(quiet), ExitStack() as stack:
            stack.enter_context(exit_if_stuck_after([signal.SIGTERM, signal.SIGINT]))
            yield _progress_bar(stack) if sys.stderr.isatty() and not quiet else None
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if os.environ.get("PCAQS_DEBUG"):
            raise
        sys.exit(_report_failure(error, as_json))
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def log_to_standard_error(quiet: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("pcaqs_airflow"), _StandardError()
    level = logger.level
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True


def show(result: Any, text: str, as_json: bool) -> None:
    click.echo(json.dumps(result, indent=2) if as_json else text)


def _report_failure(error: Exception, as_json: bool) -> int:
    message = redact(str(error))
    if not isinstance(error, PcaqsError):
        message = f"{type(error).__name__}: {message}\nPCAQS_DEBUG=1 shows where this happened."
    refused = isinstance(error, GateRefusedError)
    click.echo(message if refused else f"Error: {message}", err=True)
    if as_json:
        facts = error.facts if isinstance(error, GateRefusedError) else {}
        show({**facts, "published": False, "error": message}, "", as_json)
    return error.exit_code if isinstance(error, PcaqsError) else 1


class _StandardError(logging.Handler):
    """Looks the stream up for each line, since the progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(redact(record.getMessage()), file=sys.stderr)


def _progress_bar(stack: ExitStack) -> Progress:
    from rich.console import Console
    from rich.progress import Progress as Bars

    bars = Bars(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = stack.enter_context(bars).add_task("Starting", total=None)
    return lambda label, done, total: bars.update(
        task, description=label, completed=done, total=total
    )
