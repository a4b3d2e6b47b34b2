"""The gate's report, as data and as a page."""
