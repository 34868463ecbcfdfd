"""Attention, and the batched matrix products of which it is made, on local tensors.

It may use `_base`.
"""
