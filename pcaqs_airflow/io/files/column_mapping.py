"""Delta and Iceberg rename and drop columns without writing their files again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.retyping import is_list


@dataclass(frozen=True)
class ColumnMapping:
    """The table's present name for each field of its files, at any depth.

    Attributes:
        by_id: Names by field id. A file's ids decide, if the file and the table both have ids.
        by_path: Names by the stored names of a field and of the structs around it.
    """

    by_id: dict[str, str]
    by_path: dict[str, str]

    @staticmethod
    def path(parent: str, name: str) -> str:
        """The key in `by_path` of a field whose struct has the key `parent`."""
        return f"{parent}\0{name}"

    def names(self, stored: pa.Schema) -> dict[str, str]:
        """The table's name for each column of a file."""
        return {own.name: new.name for own, new in zip(stored, self.renamed(stored), strict=True)}

    def renamed(self, stored: Iterable[pa.Field], parent: str = "") -> list[pa.Field]:
        """A file's fields with the table's names. A dropped one gets a name that no table has."""
        fields = []
        for field in stored:
            notes, path = field.metadata or {}, self.path(parent, field.name)
            number = notes.get(b"PARQUET:field_id") or notes.get(b"iceberg.id")
            if number and self.by_id:
                name = self.by_id.get(number.decode())
            elif self.by_path:
                name = self.by_path.get(path) or self.by_path.get(path.lower())
            else:
                raise SourceError(
                    f"A data file has no field id for {field.name!r}, and the table has no name "
                    "mapping. Set the table's property schema.name-mapping.default."
                )
            fields.append(pa.field(name or f"dropped\t{field.name}", self._type(field.type, path)))
        return fields

    def _type(self, kind: pa.DataType, path: str) -> pa.DataType:
        """The same layout in memory, so that an array can be viewed as this type."""
        if pa.types.is_struct(kind):
            return pa.struct(self.renamed(kind, path))
        if pa.types.is_map(kind):
            return pa.map_(self._type(kind.key_type, path), self._type(kind.item_type, path))
        if pa.types.is_fixed_size_list(kind):
            return pa.list_(self._type(kind.value_type, path), kind.list_size)
        if is_list(kind):
            wrap = pa.large_list if pa.types.is_large_list(kind) else pa.list_
            return wrap(self._type(kind.value_type, path))
        return kind
