"""Past runs in a workdir: list them, publish one again, and delete old ones."""
