"""Keep the published rows that still exist, and sample only what is new."""
