"""What the rest of `distributed` stands on: layouts, sums of gradients and dry runs.

It uses no other folder of `distributed`.
"""
