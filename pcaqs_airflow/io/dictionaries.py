"""Dictionaries hold values apart from the rows, so a sample must not keep the source's whole."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from pcaqs_airflow.io.table import take_values


def trim_dictionaries(data: pa.Table) -> pa.Table:
    """The same rows, with only the values that they use in each dictionary, in the same order."""
    for index, field in enumerate(data.schema):
        if _has_dictionary(field.type):
            parts = [_trimmed(values) for values in data.column(index).chunks]
            data = data.set_column(index, field, pa.chunked_array(parts, field.type))
    return data


def _has_dictionary(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, children))


def _trimmed(values: pa.Array) -> pa.Array:
    """`values` must come from `take`, which leaves no hidden rows in nested arrays."""
    kind = values.type
    if not _has_dictionary(kind):
        return values
    if isinstance(values, pa.ExtensionArray):
        return pa.ExtensionArray.from_storage(kind, _trimmed(values.storage))
    if isinstance(values, pa.DictionaryArray):
        used = pc.unique(values.indices).drop_null().sort()
        indices = pc.index_in(values.indices, value_set=used).cast(kind.index_type)
        dictionary = take_values(values.dictionary, used)
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=kind.ordered)
    if isinstance(values, pa.StructArray):
        children = [_trimmed(child) for child in values.flatten()]
        mask = values.is_null() if values.null_count else None
        return pa.StructArray.from_arrays(children, type=kind, mask=mask)
    buffers, children = values.buffers()[: kind.num_buffers], [_trimmed(values.values)]
    return pa.Array.from_buffers(kind, len(values), buffers, -1, values.offset, children)
