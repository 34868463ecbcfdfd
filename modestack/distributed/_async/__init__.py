"""Waiting for asynchronous collectives when their tensors are used: `auto_wait`, `CommTensor`.

It uses no other folder of `distributed`.
"""
