"""Halo exchange, and the sliding windows that need it: convolution, pooling and resampling.

It may use `_base`.
"""
