"""Running one test on several processes, for `@pytest.mark.ranks`.

Of the rest of `testing`, it may use only `_devices`.
"""
