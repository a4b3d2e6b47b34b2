"""Replay real series through the source checks, honest and with planted faults."""
