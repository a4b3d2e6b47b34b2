"""Checks of the source itself, against the job's history."""
