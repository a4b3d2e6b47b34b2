"""Filtering any other source, and copying it as Parquet."""
