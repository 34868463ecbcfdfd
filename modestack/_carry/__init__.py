"""Taking scopes to threads, tasks, generators and checkpoints.

It may use `_stack` and what that uses.
"""
