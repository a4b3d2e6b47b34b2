"""PySpark's habits on import, which reach us even without Spark: Great Expectations imports it."""

import sys
import warnings
from importlib.util import find_spec


def tame_pyspark_import() -> None:
    if "pyspark" not in sys.modules and not find_spec("pyspark"):
        return
    # `pyspark.sql.connect` takes a `__main__` with no `__file__`, as under `python -c`, for a
    # doctest run. If one of Spark Connect's libraries is missing, it then calls `sys.exit(0)`.
    vars(sys.modules["__main__"]).setdefault("__file__", None)
    # No pandas data goes through Spark here.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
