"""Reproduce "PCA-Guided Quantile Sampling" through `pcaqs_airflow.sample`. See docs/paper.md."""
