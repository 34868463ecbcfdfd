"""`fingerprint` and `cache_by_layout`: keys for what a trace or a plan depends on.

It may use every folder of the core but `_patches`.
"""
