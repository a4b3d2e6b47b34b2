from pcaqs_airflow.cli import main

main()
