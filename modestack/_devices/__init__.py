"""Which device a result gets, for factories and for random draws.

It may use only `_torch`.
"""
