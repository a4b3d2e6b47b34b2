import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import pcaqs_airflow
from pcaqs_airflow.io.encoding import CategoryColumn, Encoding
from pcaqs_airflow.io.hashing import hash_rows

WORDS = pa.array(["a", "a", None, "b", "b", "a"])


@pytest.mark.parametrize(
    "encoded",
    [
        pc.run_end_encode(WORDS),
        WORDS.dictionary_encode(null_encoding="encode"),
        pa.DictionaryArray.from_arrays([0, 0, None, 1, 1, 0], pa.array("ab", pa.string_view())),
    ],
    ids=["runs", "null in the dictionary", "dictionary of views"],
)
def test_a_layout_changes_no_code_or_hash(encoded):
    ours, usual = (pa.table({"w": values}).slice(1) for values in (encoded, WORDS))
    encoding = Encoding([], [CategoryColumn("w", ["a", "b"])])
    assert np.array_equal(encoding.encode(ours).codes, encoding.encode(usual).codes)
    assert np.array_equal(hash_rows(ours, ["w"], 0), hash_rows(usual, ["w"], 0))


def test_run_end_encoded_numbers_are_compared():
    source = pa.table({"row": np.arange(2000) % 2, "x": pc.run_end_encode(np.arange(2000) // 10)})
    assert pcaqs_airflow.compare(source, pcaqs_airflow.sample(source, rows=200)).passed
    assert not pcaqs_airflow.compare(source, source.slice(0, 200)).passed
