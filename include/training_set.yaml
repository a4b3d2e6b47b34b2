# The settings of dags/training_set_refresh.py. Outside Airflow:
#   pcaqs run flights/ training_set.parquet --config include/training_set.yaml

# A tenth of the flights, chosen for a model that predicts `late`.
rate: 0.1
target: late

# One table with a `split` column. The key decides a flight's split, so it never changes.
splits: {train: 0.8, test: 0.2}
key: flight_id

# Flights that were published stay, and only new files are read.
incremental: true

# Your own expectations gate too.
suite:
  - {type: expect_column_values_to_not_be_null, kwargs: {column: dep_delay}}
