"""Pushdown: the database draws candidates and counts the table, so that few rows leave it.

It takes three scans in one snapshot. fetch_plan.py counts the table and its classes, fetch.py gets
the candidates, and counts.py counts the gate's bins. The later stages sample the candidates.
"""
