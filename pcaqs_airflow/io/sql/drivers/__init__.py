"""How queries are run through each kind of Airflow hook."""
