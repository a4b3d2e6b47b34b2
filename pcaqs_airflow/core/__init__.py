"""Arrays in, arrays out: no I/O, Airflow or Great Expectations."""
