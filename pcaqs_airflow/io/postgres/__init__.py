"""PostgreSQL tables, through ADBC."""
