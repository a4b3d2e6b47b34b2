"""The Airflow layer. Nothing below it imports Airflow."""
