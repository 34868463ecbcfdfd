"""The function mode of `on_mesh`, and its handler for each family of torch functions.

It may use every other folder of `distributed`.
"""
