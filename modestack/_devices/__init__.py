"""Which device a result gets, for factories, random samples and NumPy, and the note on errors.

It may use only `_callsite` and `_torch`.
"""
