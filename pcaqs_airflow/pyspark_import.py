"""A guard for the imports that reach PySpark. Great Expectations is one, even without Spark."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_pyspark() -> Iterator[None]:
    """Keep PySpark from ending the process, and from warning about pandas, which it never gets.

    `pyspark.sql.connect` takes a `__main__` with no `__file__`, as in a notebook, for a run of its
    own doctests. If one of Spark Connect's libraries is missing, it then calls `sys.exit(0)`.
    """
    main = vars(sys.modules["__main__"])
    had_file = "__file__" in main
    main.setdefault("__file__", None)
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
    try:
        yield
    finally:
        if not had_file:
            del main["__file__"]
