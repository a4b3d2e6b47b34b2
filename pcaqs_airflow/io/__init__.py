"""Sources and destinations, and the way from their rows to the core's arrays."""
