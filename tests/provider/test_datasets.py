from dataclasses import astuple
from types import SimpleNamespace

import pytest

from pcaqs_airflow.provider.assets import default_asset
from pcaqs_airflow.provider.datasets import dataset_at, file_dataset

AZURE = "shop.dfs.core.windows.net"
STORED = {
    "shop": SimpleNamespace(conn_type="postgres", host="db", port=None, schema="shop"),
    "maria": SimpleNamespace(conn_type="mysql", host="db", port=3306, schema="crm"),
}


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("/lake/trips/", ("file", "/lake/trips")),
        ("s3://conn@lake/trips/", ("s3://lake", "trips")),
        ("abfss://conn@lake/trips", ("abfss://lake", "trips")),
        (f"abfss://conn@lake@{AZURE}/trips", (f"abfss://lake@{AZURE}", "trips")),
        ("delta+s3://conn@lake/trips?version=3", ("s3://lake", "trips")),
        ("postgresql://me:p@ss@db:6432/shop?table=a.b", ("postgres://db:6432", "shop.a.b")),
        ("postgresql://me@db/shop?password=pw&table=b", ("postgres://db:5432", "shop.public.b")),
        ("postgresql://shop@?table=b", ("postgres://db:5432", "shop.public.b")),
        ("sql://maria?table=people", ("mysql://db:3306", "crm.people")),
        ("duckdb:///data/shop.db?table=orders", ("duckdb:///data/shop.db", "orders")),
        ("iceberg://conn@main/sales.orders", ("iceberg://main", "sales.orders")),
    ],
)
def test_a_dataset_s_name_has_no_connection_or_password(uri, expected):
    assert astuple(dataset_at(uri, SimpleNamespace(connection=STORED.get))) == expected


@pytest.mark.parametrize("uri", ["a.parquet", "s3://key:secret@lake/a", "duckdb:///a.db?table=b"])
def test_only_a_fixed_file_has_a_uri_at_parse_time(uri):
    assert file_dataset(uri) is None


def test_two_azure_containers_are_two_assets():
    assets = [default_asset(f"abfss://{name}@{AZURE}/s.parquet", "other") for name in "ab"]
    assert [asset.uri for asset in assets] == [f"abfss://{AZURE}/{n}/s.parquet" for n in "ab"]
