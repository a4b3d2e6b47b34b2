"""Parquet files as one table, read in place."""
