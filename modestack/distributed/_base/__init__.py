"""What the rest of `distributed` stands on: layouts, groups, gradient sums and dry runs.

It uses no other folder of `distributed`.
"""
