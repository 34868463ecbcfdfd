"""Getting a torch call to its handler: the entries that we put on torch's stack.

It may use `_functions`, `_devices` and `_records`.
"""
