"""Finds the rows that a table has deleted or `where` rejects, so that later reads can skip them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.files.data_file import Piece, RowGroup
from pcaqs_airflow.io.files.footers import Footer
from pcaqs_airflow.io.files.piece_reader import PieceReader, pooled
from pcaqs_airflow.io.retyping import is_variable
from pcaqs_airflow.io.table import chunk_rows, even_sizes, regroup

if TYPE_CHECKING:
    from pcaqs_airflow.io.filters.row_filter import RowFilter

_ROWS_FILTERED_TOGETHER = 2**20  # Each task pays for a DuckDB connection.


def without_rows(piece: Piece, deleted: NDArray[np.integer]) -> Piece:
    """A whole file's piece, less the rows at the positions `deleted`."""
    keep = np.ones(piece.rows, bool)
    keep[deleted] = False
    groups = [group.narrowed(keep[group.start :][: group.stored]) for group in piece.groups]
    return replace(piece, groups=[group for group in groups if group.rows])


def apply_filter(
    row_filter: RowFilter, footers: Sequence[Footer], reader: PieceReader, engine: Engine
) -> list[Footer]:
    """Keep the rows that match. Only row groups that statistics leave in doubt are read."""
    bounds = row_filter.bounds(list(reader.schema))
    kept: dict[str, list[RowGroup]] = {}
    doubtful = []
    for footer in footers:
        by_answer: dict[bool | None, list[RowGroup]] = {True: [], False: [], None: []}
        for group in footer.piece.groups:
            answers = {
                b and b.holds(footer.statistics.get((group.index, b.column))) for b in bounds
            }
            answer = False if False in answers else None if None in answers else True
            by_answer[answer].append(group)
        kept[footer.piece.path] = by_answer[True]
        doubtful.append(replace(footer.piece, groups=by_answer[None]))
    shards = [[pool] for pool in pooled(doubtful, _ROWS_FILTERED_TOGETHER)]
    for found in engine.map(partial(_narrowed, row_filter, reader), shards, "Filtering"):
        for path, group in found:
            kept[path] += [group] if group.rows else []
    return [
        replace(f, piece=replace(f.piece, groups=sorted(kept[f.piece.path], key=lambda g: g.index)))
        for f in footers
    ]


def _narrowed(
    row_filter: RowFilter, reader: PieceReader, pool: list[Piece]
) -> list[tuple[str, RowGroup]]:
    # The size of text is not measured yet, so text is read in small batches.
    batch_rows = chunk_rows(reader.schema, 2000 * any(is_variable(f.type) for f in reader.schema))
    groups = [(piece.path, group) for piece in pool for group in piece.groups]
    sizes = [group.rows for _, group in groups]
    counts = even_sizes(sum(sizes), batch_rows)
    tables = regroup(reader.read(pool, batch_rows), counts)
    if not reader.schema:  # Such as `random() < 0.5`. A table of no columns has no rows.
        tables = (pa.table({"nothing": pa.nulls(count)}) for count in counts)
    with row_filter.matcher() as matches:
        masks = np.split(np.concatenate([matches(rows) for rows in tables]), np.cumsum(sizes)[:-1])
    return [(path, group.narrowed(mask)) for (path, group), mask in zip(groups, masks, strict=True)]
