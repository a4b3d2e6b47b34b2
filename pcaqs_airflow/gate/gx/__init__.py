"""Everything that uses Great Expectations."""
