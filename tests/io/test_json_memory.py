"""The keys of a JSON file come from every line, in memory that does not grow with the lines."""

import json

import duckdb

from pcaqs_airflow.io.text.duckdb_reader import JsonFiles, TextReader
from pcaqs_airflow.storage import locate


def test_the_keys_of_many_lines_are_found_in_little_memory(tmp_path):
    file, row = tmp_path / "t.jsonl", {f"x{number}": 0.5 for number in range(30)}
    file.write_text(f"{json.dumps(row)}\n" * 200_000 + '{"late": 1}\n')
    with duckdb.connect(config={"memory_limit": "256MB", "threads": 1}) as connection:
        files = JsonFiles(TextReader(connection, locate(str(file), None), "json", {}), [str(file)])
    assert list(files.columns) == [*row, "late"]
