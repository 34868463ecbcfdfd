"""Operators that have no handler. Each gets a sharding rule, a decomposition or a gather.

It may use `_base`.
"""
