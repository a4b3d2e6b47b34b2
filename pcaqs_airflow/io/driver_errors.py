"""Drivers' errors, sorted into permanent and transient ones, without secrets or row values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.redaction import redact

# The classes of SQLSTATE for connections, rollbacks, resources, locks, operators and the system.
TRANSIENT_STATES = ("08", "40", "53", "55", "57", "58", "XX", "25P03")
# Those for transactions, logins and privileges also have messages that quote no row.
_VALUE_FREE_STATES = ("08", "25", "28", "40", "42501", "53", "55", "57")
# These are for a value that does not fit its type, and for a row that breaks a constraint.
_STATES_ABOUT_ROWS = ("22", "23")
_MAY_QUOTE_ROWS = "pcaqs: the message may quote a row"


class TransientError(RuntimeError):
    """A failure that a retry may not meet, such as a dropped connection or a lost race."""


def sqlstate(error: BaseException) -> str | None:
    """The error's five-character SQLSTATE, wherever its driver keeps it."""
    fields = error.args[0] if error.args and isinstance(error.args[0], dict) else {}  # Redshift
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or fields.get("C")
    return state if isinstance(state, str) and len(state) == 5 else None


def is_named(error: Exception, *names: str) -> bool:
    """Whether `error` is of a class with one of `names`. Each driver defines its own classes."""
    return any(kind.__name__ in names for kind in type(error).__mro__)


@contextmanager
def touching_rows() -> Iterator[None]:
    """Mark errors raised while a query runs, so that `translated` leaves their message out.

    Mistakes in the SQL itself are met earlier, when the query is described, and are shown whole.
    """
    try:
        yield
    except Exception as error:
        ours = isinstance(error, PcaqsError | TransientError)
        if not (ours or (sqlstate(error) or "").startswith(_VALUE_FREE_STATES)):
            error.add_note(_MAY_QUOTE_ROWS)
        raise


@contextmanager
def hiding_rejected_rows() -> Iterator[None]:
    """Like `touching_rows`, for SQL that cannot be described first, so its mistakes must show."""
    try:
        yield
    except Exception as error:
        is_about_rows = (sqlstate(error) or "").startswith(_STATES_ABOUT_ROWS)
        if is_about_rows or is_named(error, "DataError", "IntegrityError"):
            error.add_note(_MAY_QUOTE_ROWS)
        raise


@contextmanager
def translated(
    kind: type[PcaqsError],
    doing: str,
    is_permanent: Callable[[Exception], bool],
    secrets: Iterable[str | None] = (),
    reword: Callable[[str], str] = str,
) -> Iterator[None]:
    """Raise `kind` or TransientError in place of a driver's error, which may quote a secret."""
    try:
        yield
    except (PcaqsError, TransientError, MemoryError):
        raise
    except Exception as error:
        # What follows these marks is our own SQL, which is long and not the user's to mend.
        cause = reword(str(error).partition("Query was:")[0].partition("\nLINE ")[0])
        if _MAY_QUOTE_ROWS in getattr(error, "__notes__", ()):
            code = f"SQLSTATE {sqlstate(error)}" if sqlstate(error) else type(error).__name__
            cause = (
                f"the query failed while it ran ({code}). The database's message may quote a "
                "row, so it is not shown. Run the query there to see it"
            )
        for secret in filter(None, secrets):
            cause = cause.replace(secret, "***").replace(quote(secret, safe=""), "***")
        cause = " ".join(redact(cause).split())[:1000].rstrip(".!")
        if is_permanent(error):
            raise kind(f"Cannot {doing}: {cause}. Correct this, and run again.") from None
        raise TransientError(f"Could not {doing}: {type(error).__name__}: {cause}") from None
