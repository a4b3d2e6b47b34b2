"""Everything that uses Great Expectations."""

from pcaqs_airflow.pyspark_import import importing_pyspark

with importing_pyspark():
    import great_expectations  # noqa: F401
