"""Checks of the source itself: what is new in it, against the job's own history.

During the full read, `watch` notes fingerprints of rows and a sample of the new ones. `turnover`
works out what came and what went, and `batch` describes the new rows. `drift` then applies the
rules of `row_rules`, `column_rules` and `relation_rules` to the `history`.
"""
