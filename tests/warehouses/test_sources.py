"""What every database promises as a source."""

import traceback
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from pcaqs_airflow.engines import ThreadEngine
from pcaqs_airflow.errors import SettingsError, SourceError
from tests.io.support import at, rows_of, source
from tests.warehouses.engines import ALL, on

HARD_TEXTS = [
    "10%",
    "10%%",
    "it's",
    '"x"',
    "a\\b",
    "\\",
    "'; --",
    "?",
    ":x",
    "${env:HOME}",
    "é\n日",
]


def values(table):
    return sorted(tuple(row.values()) for row in table.to_pylist())


def test_parameters_stay_values(bench, engine):
    engine.run("CREATE TABLE @t (n INT, note TEXT)")
    engine.insert("t", *enumerate(HARD_TEXTS))
    assert values(bench.read(engine.table("t"))) == list(enumerate(HARD_TEXTS))
    params = {"notes": HARD_TEXTS[1::2], "least": -1}
    where = "note IN :notes AND 1-:least = 2 -- :not_one"
    rows = bench.read(engine.table("t"), where=where, params=params, columns=[engine.name("n")])
    assert values(rows) == [(n,) for n in range(1, len(HARD_TEXTS), 2)]


def test_a_percent_sign_in_the_sql_means_itself(bench, engine):
    engine.run("CREATE TABLE @t (n INT, promo TEXT)")
    engine.insert("t", (1, "10%"), (2, "10%%"), (3, "10%"))
    rows = bench.read(engine.table("t"), where="promo <> '10%' AND n > :n", params={"n": 0})
    assert values(rows) == [(2, "10%%")]


def test_a_query_with_exclude_gives_values_and_not_names(bench, engine):
    engine.run('CREATE TABLE @t ("select" INT, "Mixed" TEXT, email TEXT)')
    engine.insert("t", (1, "x", "ann@example.org"))
    query = engine.sql("SELECT * FROM @t") + ";"
    rows = bench.read(engine.uri, query=query, exclude=[engine.name("email")])
    assert rows.to_pydict() == {"select": [1], "Mixed": ["x"]}


def test_exclude_holds_for_a_column_that_a_join_repeats(bench, engine):
    engine.run("CREATE TABLE @a (x INT, email TEXT)", "CREATE TABLE @b (y INT, email TEXT)")
    for name in "ab":
        engine.insert(name, (1, "ann@example.org"))
    query = engine.sql("SELECT * FROM @a AS a JOIN @b AS b ON x = y")
    try:
        rows = bench.read(engine.uri, query=query, exclude=[engine.name("email")])
    except (SettingsError, SourceError) as error:
        assert "email" in str(error).lower()
    else:
        assert values(rows) == [(1, 1)]


@on(*(name for name in ALL if name != "sqlite"))
def test_types_are_the_declared_ones(bench, engine):
    table = engine.sql("CREATE TABLE @t (n BIGINT, price DECIMAL(20, 4), d DATE, seen TIMESTAMP)")
    if engine.dialect in ("mysql", "clickhouse"):  # Their timestamps have whole seconds by default.
        table = table.replace("DATETIME", "DATETIME(6)").replace("DateTime)", "DateTime64(6))")
    engine.execute(table)
    row = (2**53 + 1, Decimal("1234567890123456.0001"), date(2030, 1, 2))
    seen = datetime(2030, 1, 2, 3, 4, 5, 6)
    engine.insert("t", (*row, seen), (0, None, None, None))
    params = {"price": row[1], "d": row[2], "seen": seen}
    where = "price = :price AND d = :d AND seen = :seen"
    ((*found, found_seen),) = values(bench.read(engine.table("t"), where=where, params=params))
    assert (*found, found_seen.replace(tzinfo=None)) == (*row, seen)
    n, price, day, seen = bench.read(engine.table("t"), where="n = 0").schema.types
    assert (n, day) == (pa.int64(), pa.date32())
    assert pa.types.is_decimal(price) and pa.types.is_timestamp(seen)


def test_a_mistake_is_permanent_and_named(bench, engine):
    engine.run("CREATE TABLE @t (n INT)")
    with pytest.raises(SourceError, match=r"(?i)missing"):
        bench.snapshot(engine.table("missing"))
    with pytest.raises(SourceError, match=r"(?i)nowhere"):
        bench.snapshot(engine.table("t"), where="nowhere = 1")


@on(*(name for name in ALL if name not in ("sqlite", "mariadb")))  # Their casts never fail.
def test_an_error_quotes_no_row(bench, engine):
    engine.run("CREATE TABLE @t (email TEXT)")
    engine.insert("t", ["1"], ["ann@example.org"])
    with pytest.raises(SourceError, match="may quote a row") as raised:
        bench.snapshot(
            engine.table("t"),
            where=engine.sql("CAST(email AS INT) > 0").replace("Nullable(Int32)", "Int32"),
        )
    assert "ann@" not in "".join(traceback.format_exception(raised.value)[-1:])
    assert raised.value.__suppress_context__


def test_a_watermark_gives_only_the_new_rows(engine, tmp_path):
    engine.run("CREATE TABLE @t (n INT, loaded DATE)")
    table = source(engine.table("t"), watermark=engine.name("loaded"), incremental=True, rate=0.5)

    def read(previous, *new_rows):
        if new_rows:
            engine.insert("t", *((n, date(2030, 1, day)) for n, day in new_rows))
        found = table.snapshot(at(tmp_path / "extract"), ThreadEngine(1), previous)
        new = found.subset(piece.id for piece in found.pieces if not piece.carried)
        return found.snapshot, sorted(rows_of(new)[0].to_pylist())

    first, rows = read(None, (1, 1), (2, 2))
    assert rows == [1, 2]
    second, rows = read(first, (3, 3), (4, 3))
    assert rows == [3, 4] and second.pieces[0].id == first.pieces[0].id
    third, rows = read(second)
    assert rows == [] and sum(piece.rows for piece in third.pieces) == 4
    with pytest.raises(SourceError, match=r"not append-only: it had 4 rows .* now has 5"):
        read(third, (5, 3), (6, 4))
    engine.insert("t", (7, None))
    with pytest.raises(SourceError, match="null in 1 rows"):
        read(None)
