# The settings of dags/training_set_refresh.py. Outside Airflow:
#   pcaqs run payments/ training_set.parquet --config include/training_set.yaml

# All fraud and 5% of the rest, with weights that restore the true balance.
stratify_by: fraud
class_rates: {1: 1.0}
rate: 0.05

# A payment's draw comes from its id, so most of the set stays the same from night to night.
key: payment_id
selection: random

# A new file that lacks a feature would otherwise reach the model as nulls.
suite:
  - {type: expect_column_values_to_not_be_null, kwargs: {column: amount}}
  - {type: expect_column_values_to_not_be_null, kwargs: {column: velocity}}
  - {type: expect_column_values_to_not_be_null, kwargs: {column: distance}}
  - {type: expect_column_values_to_not_be_null, kwargs: {column: account_age}}
