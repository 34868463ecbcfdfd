"""What we know of torch's functions: their variants, and the names of their arguments.

It may use only `_torch`.
"""
