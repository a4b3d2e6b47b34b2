"""Read a sample once, chunk by chunk, into everything that its metrics need."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pcaqs_airflow.config.sampling import MOST_SPLITS
from pcaqs_airflow.core.fidelity.view import View
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.gate.reference import Bins, summarise
from pcaqs_airflow.gate.schema import UnreadableError, with_source_types
from pcaqs_airflow.io.encoding import Encoding, is_number, number_arrays, plain
from pcaqs_airflow.io.table import Chunk, Table


@dataclass(frozen=True)
class SampleReader:
    """Summarises a sample on its source's bins, and keeps the share `keep` of its rows."""

    source: pa.Schema
    encoding: Encoding
    bins: Bins
    weight_column: str | None
    split_column: str | None
    keep: float

    def read(self, sample: Table, engine: Engine) -> dict[str, View]:
        """Each split by its name. Without splits, the whole sample has the name ""."""
        names = [*self.source.names, *filter(None, [self.weight_column, self.split_column])]
        views: dict[str, View] = {}
        for found in engine.map(self._try_chunk, sample.shards(names), "Validating"):
            if isinstance(found, str):
                raise UnreadableError(found)
            views |= {name: views[name] + view if name in views else view for name, view in found}
            self._check_splits(len(views))
        if not all(0 < view.summary.weight < np.inf for view in views.values()):
            raise UnreadableError(f"The weights in {self.weight_column!r} have no positive sum.")
        return views

    def _try_chunk(self, chunk: Chunk) -> list[tuple[str, View]] | str:
        """A fault comes back as text, since an engine may wrap an exception in its own."""
        try:
            return self._read_chunk(chunk.data, chunk.index)
        except UnreadableError as error:
            return str(error)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
            return "Some of the sample's values cannot be read as the source's types."

    def _read_chunk(self, data: pa.Table, index: int) -> list[tuple[str, View]]:
        weights, names, splits = None, [""], np.zeros(len(data), int)
        if name := self.weight_column:
            if not is_number(data.schema.field(name).type):
                raise UnreadableError(f"The weights in {name!r} are not numbers.")
            weights = next(number_arrays(data, [(name, None)])).astype(np.float64)
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise UnreadableError(f"Some weights in {name!r} are null, negative or infinite.")
        if name := self.split_column:
            coded = plain(data[name]).cast(pa.string()).combine_chunks().dictionary_encode()
            if coded.null_count:
                raise UnreadableError(f"Some rows have no split: {name!r} is null in them.")
            names, splits = coded.dictionary.to_pylist(), coded.indices.to_numpy()
            self._check_splits(len(names))
        features, views = self.encoding.encode(with_source_types(data, self.source)), []
        kept = stream(0, "gate", index).random(len(data)) < self.keep
        for code, split in enumerate(names):
            rows, some = np.flatnonzero(splits == code), np.flatnonzero(kept & (splits == code))
            own, drawn = (None, None) if weights is None else (weights[rows], weights[some])
            summary = summarise(features.take(rows) if len(names) > 1 else features, self.bins, own)
            views.append((split, View(self.bins, summary, features.take(some), drawn)))
        return views

    def _check_splits(self, count: int) -> None:
        if count > MOST_SPLITS:
            raise UnreadableError(
                f"Column {self.split_column!r} names over {MOST_SPLITS} splits, the limit. "
                "If it does not name splits, drop it or give split_column another name."
            )
