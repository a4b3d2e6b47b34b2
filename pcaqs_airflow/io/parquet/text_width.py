"""How large a row's text is once it is decoded, so that a chunk of rows fits in memory.

A footer gives only the encoded size. A long value that repeats is stored once, in a dictionary,
so the dictionaries that are most likely to hide one are read.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pcaqs_airflow.io.files.data_file import Piece
from pcaqs_airflow.io.parquet.files import leaf_indices, open_piece
from pcaqs_airflow.io.retyping import byte_lengths, leaf_values, variable_bytes_per_row
from pcaqs_airflow.storage import Location

_LONG_VALUE_BYTES = 512
_CHEAP_BYTES_PER_ROW = 64
_PROBED_ROWS = 1024


@dataclass(frozen=True)
class Suspect:
    """A column of a row group whose dictionary is large enough to hold a long value.

    Attributes:
        statistics_bytes: The length of its extremes. Writers leave out those that are long.
    """

    group: int
    leaf: int
    dictionary_bytes: int
    statistics_bytes: float


def stored_width(
    parquet: pq.ParquetFile, names: Collection[str]
) -> tuple[float, dict[str, list[Suspect]]]:
    """The footer's largest size of the columns `names` in a row, and each column's suspects."""
    leaves, widest = leaf_indices(parquet, names), 0.0
    suspects: dict[str, list[Suspect]] = {}
    for index in range(parquet.num_row_groups if leaves else 0):
        group, width = parquet.metadata.row_group(index), 0.0
        for leaf in leaves if group.num_rows else []:
            chunk = group.column(leaf)
            is_text, size = chunk.physical_type == "BYTE_ARRAY", chunk.total_uncompressed_size
            statistics = chunk.statistics if is_text else None
            # The rows that have a value may all lie together.
            nulls = (statistics and statistics.null_count) or 0
            if not is_text or chunk.num_values > group.num_rows:
                width += max(size, 8 * chunk.num_values) / group.num_rows
            else:
                width += size / min(max(group.num_rows - nulls, _PROBED_ROWS), group.num_rows)
            if is_text and chunk.has_dictionary_page:
                pages = chunk.total_compressed_size - (
                    chunk.data_page_offset - chunk.dictionary_page_offset
                )
                extremes = float("inf")
                if statistics and statistics.has_min_max:
                    extremes = len(statistics.min_raw + statistics.max_raw)
                if size - pages > _LONG_VALUE_BYTES:
                    suspect = Suspect(index, leaf, size - pages, extremes)
                    suspects.setdefault(chunk.path_in_schema, []).append(suspect)
        widest = max(widest, width)
    return widest, suspects


def worst_suspects(found: Sequence[tuple[Piece, Suspect]]) -> list[tuple[Piece, Suspect]]:
    """The largest dictionary of a column, and the one whose statistics suggest long values."""
    largest = max(found, key=lambda pair: pair[1].dictionary_bytes)
    longest = max(found, key=lambda pair: (pair[1].statistics_bytes, pair[1].dictionary_bytes))
    is_other = longest is not largest and longest[1].statistics_bytes >= 128
    return [largest, longest] if is_other else [largest]


def decoded_width(location: Location, piece: Piece, suspect: Suspect) -> float:
    """The size of a row in the suspect's densest stretch. It is read without being decoded."""
    widest = 0.0
    with (
        open_piece(
            location, piece, True, read_dictionary=[suspect.leaf], buffer_size=2**14
        ) as parquet,
        suppress(
            pa.ArrowNotImplementedError
        ),  # Arrow reads only a nested column's first dictionary.
    ):
        group = parquet.metadata.row_group(suspect.group)
        is_cheap = (
            group.column(suspect.leaf).total_compressed_size < _CHEAP_BYTES_PER_ROW * group.num_rows
        )
        for batch in parquet.reader.iter_batches(_PROBED_ROWS, [suspect.group], [suspect.leaf]):
            widest = max(widest, variable_bytes_per_row(batch))
            values = next(leaf_values(batch.column(0)))
            lengths = (
                byte_lengths(values.dictionary) if pa.types.is_dictionary(values.type) else None
            )
            if lengths is None or (pc.max(lengths).as_py() or 0) <= _LONG_VALUE_BYTES:
                break
            if not is_cheap:
                return max(widest, pc.mean(lengths).as_py())
    return widest
