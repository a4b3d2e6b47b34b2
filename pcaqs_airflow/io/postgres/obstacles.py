"""What keeps a PostgreSQL table's rows from being replaced, found before any work is done."""

from __future__ import annotations

from pcaqs_airflow.errors import DestinationError
from pcaqs_airflow.io.driver_errors import sqlstate
from pcaqs_airflow.io.postgres.connection import Session

_OWN = """WITH own (id) AS (
    SELECT to_regclass($1) UNION SELECT relid FROM pg_partition_tree(to_regclass($1)))"""
# A table that is replicated with its deletes must be able to name each deleted row.
_WITHOUT_IDENTITY = """
    FROM pg_class c WHERE c.oid IN (TABLE own) AND relkind = 'r' AND relreplident <> 'f'
    AND pg_get_replica_identity_index(c.oid) IS NULL
    AND EXISTS (
        SELECT FROM pg_publication p, pg_get_publication_tables(p.pubname::text) t
        WHERE pubdelete AND t.relid IN (TABLE own UNION SELECT pg_partition_ancestors(c.oid)))"""
# Each query names what is in the way of replacing the rows of the table $1.
_OBSTACLES = {
    f"""{_OWN} SELECT conname FROM pg_constraint
    WHERE confrelid IN (TABLE own) AND conrelid NOT IN (TABLE own)
    """: "another table points at them, through the foreign key {}. Drop that key",
    """SELECT relname FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
    WHERE inhparent = to_regclass($1) AND NOT relispartition
    """: "that would empty another table, {}, which inherits from it. Detach that table",
    """SELECT pg_get_userbyid(relowner) FROM pg_class
    WHERE oid = to_regclass($1) AND NOT pg_has_role(relowner, 'USAGE')
    """: "only its owner, {}, may set its comment. Connect as a member of that role",
    """SELECT current_user WHERE row_security_active(to_regclass($1))
    """: "row security may hide old rows from {}. Set NO FORCE ROW LEVEL SECURITY",
    # A subscriber cannot compare whole rows that have a value with no equality.
    f"""{_OWN} SELECT relname {_WITHOUT_IDENTITY} AND (relreplident <> 'd' OR EXISTS (
        SELECT FROM pg_attribute WHERE attrelid = c.oid AND format_type(atttypid, NULL)
        ~ '^(json|xml|point|line|lseg|box|path|polygon|circle)(\\[\\])?$'))
    """: "{} is in a publication, and has no replica identity. Give it a primary key",
}


def check_replaceable(session: Session, name: str, place: object) -> None:
    """Raise if the rows of the table `name` cannot be deleted, or not without harm to others."""
    for query, reason in _OBSTACLES.items():
        if found := session.rows(query, [name]):
            raise DestinationError(
                f"The rows of {place} cannot be replaced: {reason.format(*found[0])}, "
                "or publish elsewhere."
            )
    if not _without_identity(session, name) and session.find(name):
        try:
            session.run(f"EXPLAIN DELETE FROM {name}")  # It makes the checks, and deletes nothing.
        except Exception as error:
            if sqlstate(error) != "42P10":
                raise
            raise DestinationError(
                f"The rows of {place} cannot be replaced: a publication's column list or row "
                "filter does not match its replica identity. Change one, or publish elsewhere."
            ) from None


def give_replica_identity(session: Session, name: str) -> None:
    """Let a replicated table with no key name its deleted rows by all their values."""
    for table in _without_identity(session, name):
        session.run(f"ALTER TABLE {table} REPLICA IDENTITY FULL")


def _without_identity(session: Session, name: str) -> list[str]:
    query = f"{_OWN} SELECT c.oid::regclass::text {_WITHOUT_IDENTITY}"
    return [table for (table,) in session.rows(query, [name])]
