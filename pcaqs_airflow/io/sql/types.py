"""The Arrow type of a column that a database declares by name, such as `row(a bigint)`."""

from __future__ import annotations

import pyarrow as pa
from sqlglot import exp
from sqlglot.errors import SqlglotError

# The keys are SQLGlot's names, which are the same in every dialect.
_PLAIN = {
    name: kind
    for names, kind in {
        "BOOLEAN BIT": pa.bool_(),
        "TINYINT": pa.int8(),
        "UTINYINT": pa.uint8(),
        "SMALLINT": pa.int16(),
        "INT": pa.int32(),
        "BIGINT": pa.int64(),
        "FLOAT": pa.float32(),
        "DOUBLE": pa.float64(),
        "MONEY": pa.decimal128(19, 4),
        "SMALLMONEY": pa.decimal128(10, 4),
        "CHAR NCHAR VARCHAR NVARCHAR TEXT JSON XML": pa.string(),
        "BINARY VARBINARY IMAGE ROWVERSION": pa.binary(),
        "DATE": pa.date32(),
        "TIME": pa.time64("us"),
        "TIMESTAMP DATETIME DATETIME2 SMALLDATETIME": pa.timestamp("us"),
        "TIMESTAMPTZ": pa.timestamp("us", "UTC"),
    }.items()
    for name in names.split()
}


def arrow_type(name: str, dialect: str) -> pa.DataType:
    """Null for a type that is not known here, which the values must then show."""
    if dialect == "tsql" and name == "float":  # SQLGlot takes it for `real`.
        return pa.float64()
    try:
        return _converted(exp.DataType.build(name, dialect))
    except (SqlglotError, KeyError):
        return pa.null()


def decimal_type(precision: int, scale: int) -> pa.DataType:
    """Null if Arrow has no decimal of these digits."""
    if not 0 <= scale <= precision <= 76 or not precision:
        return pa.null()
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def _converted(kind: exp.DataType) -> pa.DataType:
    name, parts = getattr(kind.this, "name", ""), kind.expressions
    if name == "DECIMAL" and len(parts) == 2:
        return decimal_type(int(parts[0].name), int(parts[1].name))
    if name == "ARRAY":
        return pa.list_(_converted(parts[0]))
    if name == "MAP":
        return pa.map_(*map(_converted, parts))
    if name == "STRUCT":
        return pa.struct(
            (part.name, _converted(part.args["kind"]))
            if isinstance(part, exp.ColumnDef)
            else (f"field{place}", _converted(part))
            for place, part in enumerate(parts)
        )
    return _PLAIN[name]
