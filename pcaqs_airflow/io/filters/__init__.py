"""The `where` option, for tables that have no SQL of their own."""
