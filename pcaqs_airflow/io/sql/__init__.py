"""SQL warehouses, through the hooks of their Airflow connections."""
