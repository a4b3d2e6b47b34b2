"""Old names, until their users have moved."""

from typing import Any

from pcaqs_airflow.io.files.data_file import describe as describe
from pcaqs_airflow.io.files.listing import listed as listed
from pcaqs_airflow.io.files.reader import parquet_table


def snapshot_files(root: Any, files: Any, _: Any, engine: Any) -> Any:
    return parquet_table(root, files, engine)
