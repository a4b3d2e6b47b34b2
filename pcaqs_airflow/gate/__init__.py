"""The gate: a Great Expectations suite that judges a sample against its whole source.

Earlier stages import `gate.reference`, so this file must not import Great Expectations.
"""
