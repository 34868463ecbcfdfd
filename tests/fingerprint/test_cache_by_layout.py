"""`cache_by_layout` as a cache."""

import functools
import pathlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import modestack as ms


def test_the_cache_counts_and_evicts_as_lru_cache_does():
    ours = ms.cache_by_layout(maxsize=2)(lambda n: n)
    theirs = functools.lru_cache(maxsize=2)(lambda n: n)
    assert ours.last_miss() is None
    for n in (1, 2, 1, 3, 1, 2):
        assert ours(n) == theirs(n) and ours.cache_info() == theirs.cache_info()
    assert "evicted" in ours.last_miss()
    ours.cache_clear()
    assert ours.cache_info() == (0, 0, 2, 0) and ours.last_miss() is None


def test_values_and_the_order_of_named_parameters_do_not_count():
    @ms.cache_by_layout
    def total(a, b):
        """Sums."""
        return float(a.sum() + b)

    assert total(a=torch.ones(2), b=1) == total(b=1, a=torch.zeros(2)) == 3
    assert (total.__name__, total.__doc__) == ("total", "Sums.")


def test_a_call_that_raises_is_not_cached():
    cached = ms.cache_by_layout(lambda n: 1 / n)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            cached(0)
    assert cached.cache_info() == (0, 2, 128, 0)


def test_threads_run_at_once_and_agree_on_the_result():
    together = threading.Barrier(4, timeout=20)
    cached = ms.cache_by_layout(lambda: (together.wait(), object()))
    churned = ms.cache_by_layout(maxsize=4)(lambda n: n)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: cached(), range(4)))) == 1
        inputs = [n * n % 11 for n in range(2000)]
        assert list(pool.map(churned, inputs)) == inputs
    hits, misses, _, size = churned.cache_info()
    assert (hits + misses, size) == (2000, 4)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((8,), {}), ((), {"maxsize": "8"}), ((), {"maxsize": -1}), ((lambda: (yield),), {})],
)
def test_bad_uses_of_the_decorator_are_refused(args, kwargs):
    with pytest.raises((TypeError, ValueError), match=r"maxsize|only once"):
        ms.cache_by_layout(*args, **kwargs)


def test_the_example_traces_once_for_each_layout():
    script = pathlib.Path(__file__).parents[2] / "examples" / "cached_traces.py"
    launch = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [sys.executable, "-m", *launch, script], capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    assert "placements Shard(0) → Shard(1)" in done.stdout
    assert "hits=2, misses=2" in done.stdout
