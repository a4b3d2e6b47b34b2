"""The gate: a Great Expectations suite that judges a sample against its whole source.

Earlier stages import `gate.reference`, so this file must not import Great Expectations.
"""

from pcaqs_airflow.pyspark_import import tame_pyspark_import

tame_pyspark_import()
