"""A sampler gone wrong, for the gate to catch."""

import pyarrow.parquet as pq

from pcaqs_airflow.runs.staging import write_part


def with_the_largest_x(source):
    """Stages as many real rows as were drawn, but all from one end of the table."""

    def write_biased_part(store, name, schema, stamp, parts):
        ranked = pq.read_table(source).sort_by([("x", "descending")])
        return write_part(store, name, schema, stamp, [ranked[: sum(map(len, parts))]])

    return write_biased_part
