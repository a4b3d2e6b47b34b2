"""A PostgreSQL table, whose rows are replaced in one transaction.

DELETE and INSERT, unlike TRUNCATE or a rename, show every reader one whole sample.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import DestinationError
from pcaqs_airflow.io import conversion
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.declared import EXACT_NUMERIC, declared_type
from pcaqs_airflow.io.loading import loaded
from pcaqs_airflow.io.postgres.connection import PostgresTable, Session, check_name_lengths
from pcaqs_airflow.io.sink import ExistingOutput, ShouldWrite, StagedSample
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.sql.replacing import STAGING, Existing, SqlTable, occupant_of, require_table
from pcaqs_airflow.storage import Connections

_MOST_COLUMNS = 1600
_SQL_TYPES = {
    pa.bool_(): "boolean",
    pa.int8(): "smallint",
    pa.int16(): "smallint",
    pa.int32(): "integer",
    pa.int64(): "bigint",
    pa.float32(): "real",
    pa.float64(): "double precision",
    pa.string(): "text",
    pa.binary(): "bytea",
    pa.date32(): "date",
    pa.time64("us"): "time without time zone",
    pa.duration("us"): "interval",
    pa.timestamp("us"): "timestamp without time zone",
    pa.timestamp("us", "UTC"): "timestamp with time zone",
    pa.uuid(): "uuid",
    pa.json_(): "json",
}
# Quoted names, words, and modifiers made of numbers: nothing that could end a statement.
_TYPE_NAME = re.compile(r'(?:"[^"]+"|[\w. ]|\([\w, -]+\)|\[\])+')
# Why the rows of the table $1 may not be replaced. Each query names what is in the way.
_OBSTACLES = {
    """WITH own (id) AS (
        SELECT to_regclass($1) UNION SELECT relid FROM pg_partition_tree(to_regclass($1)))
    SELECT conname FROM pg_constraint
    WHERE confrelid IN (TABLE own) AND conrelid NOT IN (TABLE own)
    AND confdeltype IN ('c', 'n', 'd')
    """: "that would change another table, through the foreign key {}. Drop that key",
    """SELECT relname FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
    WHERE inhparent = to_regclass($1) AND NOT relispartition
    """: "that would empty another table, {}, which inherits from it. Detach that table",
    """SELECT pg_get_userbyid(relowner) FROM pg_class
    WHERE oid = to_regclass($1) AND NOT pg_has_role(relowner, 'USAGE')
    """: "only its owner, {}, may marker it. Connect as a member of that role",
    """SELECT current_user WHERE row_security_active(to_regclass($1))
    """: "row security may hide old rows from {}. Set NO FORCE ROW LEVEL SECURITY",
}


def open_sink(address: Address, settings: Settings, connections: Connections) -> PostgresSink:
    require_table(address)
    return PostgresSink(PostgresTable(address, connections))


@dataclass(frozen=True)
class PostgresSink:
    place: PostgresTable
    single_file = False

    def check(self, schema: pa.Schema) -> None:
        with self.place.transaction(DestinationError, "write") as session:
            name = self._name(session)
            self._check_replaceable(session, name)
            self._types(session, schema, self._existing(session, name))

    def existing_output(self) -> ExistingOutput | None:
        with self.place.transaction(DestinationError, "look at") as session:
            existing = self._existing(session, self._name(session))
        return occupant_of(existing)

    def publish(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        with self.place.transaction(DestinationError, "write") as session:
            # The server frees both locks when a client dies, or falls silent for this long.
            session.run("SET LOCAL idle_in_transaction_session_timeout = '15min'")
            session.run("SET LOCAL TimeZone = 'UTC'")
            bare = sql.name_parts(self.place.address.options["table"])[-1].lower()
            session.rows("SELECT pg_advisory_xact_lock(hashtext($1))::text", [f"pcaqs {bare}"])
            name = self._name(session)
            if self._existing(session, name):
                session.run(f"LOCK TABLE {name} IN EXCLUSIVE MODE")  # Readers carry on.
            existing = self._existing(session, name)
            if not should_write(occupant_of(existing)):
                return
            self._check_replaceable(session, name)
            types = self._types(session, sample.schema, existing)
            schema = conversion.schema_for("PostgreSQL", sample.schema, _sent_as)
            columns = ", ".join(f"{sql.quote(f.name)} {_sql_type(f.type)}" for f in schema)
            session.run(f"CREATE TEMPORARY TABLE {STAGING} ({columns}) ON COMMIT DROP")
            with loaded(sample, schema, conversion.check_finite) as batches:
                session.fill(STAGING, batches)
            table = SqlTable(name, session.run, session.rows, "OVERRIDING SYSTEM VALUE")
            table.replace(existing, _wide_enough(session, types), sample.marker)
            session.run("COMMIT")

    def _name(self, session: Session) -> str:
        written = self.place.address.options["table"]
        if found := session.find(written):
            return found
        *schema, _ = parts = sql.name_parts(written)
        if schema and not session.rows(
            "SELECT 1 FROM pg_namespace WHERE nspname = $1", schema[-1:]
        ):
            raise DestinationError(
                f"The schema {schema[-1]!r} of {self.place} is missing. Create it."
            )
        return sql.qualified(parts)

    def _existing(self, session: Session, name: str) -> Existing | None:
        found = session.rows(
            """SELECT obj_description(oid, 'pg_class'), relkind IN ('r', 'p'),
                relhastriggers OR relhasrules OR relhassubclass
            FROM pg_class WHERE oid = to_regclass($1)""",
            [name],
        )
        if not found:
            return None
        ((comment, is_table, has_triggers),) = found  # A partition may have triggers of its own.
        if not is_table:
            raise DestinationError(f"{self.place} is a view or the like. Name a table.")
        columns = session.rows(
            """SELECT attname::text, format_type(atttypid, atttypmod),
                atthasdef OR attidentity <> '', attgenerated <> ''
            FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
            ORDER BY attnum""",
            [name],
        )
        return Existing.of(comment, columns, has_triggers)

    def _check_replaceable(self, session: Session, name: str) -> None:
        for query, reason in _OBSTACLES.items():
            if found := session.rows(query, [name]):
                raise DestinationError(
                    f"The rows of {self.place} cannot be replaced: {reason.format(*found[0])}, "
                    "or publish elsewhere."
                )

    def _types(
        self, session: Session, schema: pa.Schema, existing: Existing | None
    ) -> dict[str, str]:
        check_name_lengths(schema.names, DestinationError)
        if len(schema) > _MOST_COLUMNS:
            raise DestinationError(
                f"PostgreSQL holds {_MOST_COLUMNS:,} columns, not {len(schema):,}. Exclude some."
            )
        types = {}
        for field, stored in zip(
            schema, conversion.schema_for("PostgreSQL", schema, _meant), strict=True
        ):
            if (plain := _sql_type(stored.type)) is None:
                raise conversion.cannot_hold("PostgreSQL", field)
            declared = declared_type(field, "postgres")
            if declared and _is_type(session, declared):
                types[field.name] = declared
            elif declared and not (existing and field.name in existing.types):
                raise DestinationError(
                    f"Column {field.name!r} is of type {declared}, which the database of "
                    f"{self.place} lacks. Create that type there, or cast the column in a query."
                )
            else:
                types[field.name] = plain
        return types


def _wide_enough(session: Session, types: dict[str, str]) -> dict[str, str]:
    """A file may declare a length that its text has outgrown, and a cast would cut it."""

    def cuts(name: str, kind: str) -> bool:
        limit = re.fullmatch(r"character(?: varying)?\((\d+)\)", kind)
        longer = f"SELECT 1 FROM {STAGING} WHERE length({sql.quote(name)}::text) > $1 LIMIT 1"
        return bool(limit and session.rows(longer, [int(limit[1])]))

    return {name: "text" if cuts(name, kind) else kind for name, kind in types.items()}


def _is_type(session: Session, name: str) -> bool:
    well_formed = _TYPE_NAME.fullmatch(name) and "--" not in name
    return bool(well_formed and session.rows("SELECT to_regtype($1) IS NOT NULL", [name])[0][0])


def _meant(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.JsonType):
        return pa.json_()
    return kind if kind == EXACT_NUMERIC else conversion.portable(kind)


def _sent_as(kind: pa.DataType) -> pa.DataType:
    """The server parses these from text, exactly."""
    kind = _meant(kind)
    as_text = isinstance(kind, pa.BaseExtensionType) or pa.types.is_decimal(kind)
    return pa.string() if as_text or pa.types.is_time(kind) else kind


def _sql_type(kind: pa.DataType) -> str | None:
    if pa.types.is_list(kind) and not pa.types.is_nested(kind.value_type):
        element = _sql_type(kind.value_type)
        return element and f"{element}[]"
    if pa.types.is_decimal(kind):
        return f"numeric({kind.precision},{kind.scale})"
    return "numeric" if kind == EXACT_NUMERIC else _SQL_TYPES.get(kind)
