"""Reading, writing and repairing torch's stack of function modes.

It may use `_dispatch` and `_records`.
"""
