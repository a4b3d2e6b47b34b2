"""pandas, NumPy and Arrow objects as Arrow tables, and rows of them as their own type again."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.columns import chosen_columns
from pcaqs_airflow.io.table import take_rows


def to_arrow(frame: Any, settings: Settings) -> pa.Table:
    """The chosen columns. A plain array's columns are named 0, 1 and so on."""
    names = _names(frame)
    chosen = set(chosen_columns(names, settings))
    places = [place for place, name in enumerate(names) if name in chosen]
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return pa.table(frame.select(places))
    return pa.table({names[place]: _arrow_column(_column(frame, place)) for place in places})


def rows_of(frame: Any, columns: list[str], rows: NDArray[np.int64], added: pa.Table) -> Any:
    """`rows` of `columns` of `frame`, with the `added` columns, as the type that `frame` is."""
    wanted = set(columns)
    places = [place for place, name in enumerate(_names(frame)) if name in wanted]
    extras = {name: added[name].to_numpy() for name in added.schema.names}
    if isinstance(frame, pa.Table | pa.RecordBatch):
        taken = take_rows(pa.table(frame.select(places)), rows)
        for name, values in extras.items():
            taken = taken.append_column(name, pa.array(values))
        return taken if isinstance(frame, pa.Table) else taken.to_batches()[0]
    if _is_pandas(frame, "DataFrame"):
        return frame.take(rows).take(places, axis=1).assign(**extras)
    if _is_pandas(frame, "Series"):
        return frame.take(rows).to_frame().assign(**extras) if extras else frame.take(rows)
    if frame.dtype.names:
        from numpy.lib import recfunctions

        taken = frame[rows][columns]
        for name, values in extras.items():
            taken = recfunctions.append_fields(taken, name, values, usemask=False)
        return taken
    taken = frame[rows] if frame.ndim == 1 else frame[rows][:, places]
    return np.column_stack([taken, *extras.values()]) if extras else taken


def _is_pandas(frame: Any, kind: str) -> bool:
    return "pandas" in sys.modules and isinstance(frame, getattr(sys.modules["pandas"], kind))


def _names(frame: Any) -> list[str]:
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return list(frame.schema.names)
    if _is_pandas(frame, "DataFrame"):
        return [str(name) for name in frame.columns]
    if _is_pandas(frame, "Series"):
        return [str(frame.name or 0)]
    if isinstance(frame, np.ndarray) and frame.ndim in (1, 2):
        width = frame.shape[1] if frame.ndim == 2 else 1
        return list(frame.dtype.names or map(str, range(width)))
    kind = f"{type(frame).__module__.partition('.')[0]}.{type(frame).__name__}"
    kind = (
        f"{frame.ndim}-D array" if isinstance(frame, np.ndarray) else kind.removeprefix("builtins.")
    )
    raise SourceError(
        f"Cannot read a {kind} as a table. Pass a pandas DataFrame, an Arrow table "
        "(as from to_arrow), or a NumPy array of one or two dimensions."
    )


def _column(frame: Any, place: int) -> Any:
    if _is_pandas(frame, "DataFrame"):
        return frame.iloc[:, place]
    if _is_pandas(frame, "Series"):
        return frame
    if frame.dtype.names:
        return frame[frame.dtype.names[place]]
    return frame[:, place] if frame.ndim == 2 else frame


def _arrow_column(values: Any) -> pa.Array | pa.ChunkedArray:
    """What Arrow cannot hold as it is, such as mixed objects or intervals, is read as text."""
    with suppress(pa.ArrowException, TypeError, OverflowError):
        column = pa.array(values, from_pandas=True)
        kind = column.type
        if not (pa.types.is_dictionary(kind) and isinstance(kind.value_type, pa.BaseExtensionType)):
            return column
    import pandas as pd

    series = pd.Series(np.asarray(values))
    if series.dtype.kind in "biuf":
        return pa.array(series)
    return pa.array(series.map(str, na_action="ignore"), pa.string(), from_pandas=True)
