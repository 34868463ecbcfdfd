"""What users enter: `device`, `Mode`, `use` and `suspend`. Also `stack()` and its relatives.

It may use `_carry`, `_stack` and what they use.
"""
