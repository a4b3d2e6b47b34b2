"""Import Great Expectations without the libraries that double its cost. For our own processes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

# The gate runs on pandas, and Great Expectations does without the others if they will not import.
_BACK_ENDS = ("azure", "boto3", "botocore", "google", "pyspark", "snowflake", "sqlalchemy")
_RARELY_USED = ("altair", "scipy.stats")


@contextmanager
def lean_imports() -> Iterator[None]:
    """After the block all import as usual, since connections and metrics may need them."""
    stand_ins: dict[str, Any] = dict.fromkeys(_BACK_ENDS) | {n: _Later(n) for n in _RARELY_USED}
    stand_ins = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name, module in stand_ins.items():
            if sys.modules[name] is module:
                del sys.modules[name]


class _Later(ModuleType):
    """Stands in for a module until something in it is used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)
