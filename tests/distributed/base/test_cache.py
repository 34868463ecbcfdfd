from modestack.distributed._base.cache import BoundedCache


def test_a_full_cache_drops_its_oldest_entry():
    cache = BoundedCache(2)
    assert [cache.get(key, lambda: "old") for key in "abc"] == ["old"] * 3
    assert [cache.get(key, lambda: "new") for key in "cba"] == ["old", "old", "new"]


def test_a_key_that_cannot_be_hashed_is_never_cached():
    cache = BoundedCache(2)
    assert [cache.get([], lambda n=n: n) for n in range(2)] == [0, 1]
