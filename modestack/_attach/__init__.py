"""`attach`: a mode that is on while chosen modules run.

It may use `_patches`, `_scopes` and what they use.
"""
