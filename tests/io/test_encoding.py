import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from scipy import stats

import pcaqs_airflow
from pcaqs_airflow.core.codes import CALENDAR
from pcaqs_airflow.io.encoding import CategoryColumn, Encoding, calendar_parts, number_arrays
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


@pytest.mark.parametrize(
    "kind", [pa.date32(), pa.date64(), pa.timestamp("s"), pa.timestamp("us", "Asia/Kolkata")]
)
def test_calendar_parts_match_arrows_own(kind):
    seconds = np.random.default_rng(0).integers(-(10**10), 10**10, 5000)
    column = pa.array(seconds, pa.timestamp("s"), mask=seconds % 9 == 0).cast(kind, safe=False)
    functions = {"month": lambda c: pc.subtract(pc.month(c), 1), "weekday": pc.day_of_week}
    for part in calendar_parts(kind):
        expected = pc.add(functions.get(part, pc.hour)(column), 2).fill_null(0)
        codes = CategoryColumn("t", CALENDAR[part], part=part).codes(pa.chunked_array([column]))
        assert codes.tolist() == expected.to_pylist()


@pytest.mark.parametrize("precision", [15, 38])
def test_decimals_are_read_as_their_values(precision):
    texts = ["0", "-0.05", "12.34", None, "-" + "9" * (precision - 2), "7" * (precision - 2)]
    column = pa.array(texts).cast(pa.decimal128(precision, 2))
    (values,) = number_arrays(pa.table({"d": column}).slice(1), [("d", None)])
    np.testing.assert_allclose(values, [float(text or "nan") for text in texts[1:]], rtol=1e-15)


def test_text_outside_the_vocabulary_is_spread_over_the_buckets():
    column = CategoryColumn("w", ["a", "a long label of text"], buckets=32)
    others = [f"{'x' * 300}{number}" for number in range(1600)] + list(map(str, range(1600)))
    codes = column.codes(pa.chunked_array([["a long label of text", None, "a", *others]]))
    assert codes[:3].tolist() == [3, 0, 2]
    assert stats.chisquare(np.bincount(codes[3:] - 4, minlength=32)).pvalue > 1e-4


@pytest.mark.parametrize("elements", [[1, 0], [0], [2, 0, 1]])
def test_some_elements_of_a_list_are_read_in_any_order(elements):
    data = pa.table({"v": pa.array([[0, 1, 2], [10, 11, 12]], pa.list_(pa.float32(), 3))})
    arrays = number_arrays(data, [("v", element) for element in elements])
    assert [list(values) for values in arrays] == [[element, 10 + element] for element in elements]
