"""Apache Iceberg tables, through PyIceberg."""
