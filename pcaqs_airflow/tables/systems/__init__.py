"""What a system's source and sink share: its URI, its connection and its errors.

A new system is one name in `address._SYSTEMS`, and a module of that name here, in `sources/` (with
`open_source`) and in `sinks/` (with `open_sink`).
"""
