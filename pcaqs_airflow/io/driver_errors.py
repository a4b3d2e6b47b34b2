"""Drivers' errors, sorted into certain and passing ones, without their secrets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.redaction import redact


class TransientError(RuntimeError):
    """A fault that a retry may not meet, such as a dropped connection or a lost race."""


@contextmanager
def translated(
    kind: type[PcaqsError],
    doing: str,
    is_certain: Callable[[Exception], bool],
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
        for secret in filter(None, secrets):
            cause = cause.replace(secret, "***").replace(quote(secret, safe=""), "***")
        cause = " ".join(redact(cause).split())[:1000].rstrip(".!")
        if is_certain(error):
            raise kind(f"Cannot {doing}: {cause}. Correct this, and run again.") from None
        raise TransientError(f"Could not {doing}: {type(error).__name__}: {cause}") from None
