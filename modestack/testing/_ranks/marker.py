"""``@pytest.mark.ranks(n)``, as the pytest process sees it: hand the test over, report back."""

import os
import sys
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, get_args

import pytest

from modestack._torch import sim
from modestack.testing._ranks.pool import Job, Launch, Outcome, Pool, RankResult

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

DEFAULT_TIMEOUT = 60.0

MESH: "pytest.StashKey[DeviceMesh]" = pytest.StashKey()  # set in a rank, and only there


class Ranks(NamedTuple):
    """The marker's arguments."""

    n: int
    timeout: float = DEFAULT_TIMEOUT


def wanted_by(item: pytest.Item) -> Ranks | None:
    marker = item.get_closest_marker("ranks")
    if marker is None:
        return None
    try:
        ranks = Ranks(*marker.args, **marker.kwargs)
        if type(ranks.n) is int and ranks.n > 0 and ranks.timeout > 0:
            return ranks
    except TypeError:
        pass
    pytest.fail(
        "ranks takes a positive number of processes and, optionally, of seconds, as in "
        f"ranks(2, timeout=120); got {marker.args} and {marker.kwargs}",
        pytrace=False,
    )


class Pools:
    """A session's workers: one pool for each number of ranks and device type."""

    def __init__(self) -> None:
        self._pools: dict[tuple[int, str], Pool] = {}

    def take_over(self, item: pytest.Item, ranks: Ranks, device_type: str) -> None:
        """Makes `item` run on the ranks, fixtures and all. Only `tmp_path` is made here."""
        if not isinstance(item, pytest.Function):
            pytest.fail("ranks marks test functions and methods only", pytrace=False)
        item.fixturenames = ["tmp_path"]  # A rank may ask for it with `getfixturevalue`.
        item.runtest = partial(self._run, item, ranks, device_type)  # type: ignore[method-assign]

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()

    def _retire(self, size: int) -> None:
        keys = [key for key in self._pools if key[0] == size]
        if results := [result for key in keys for result in self._pools.pop(key).close()]:
            _report(results, size)

    def _run(self, item: pytest.Function, ranks: Ranks, device_type: str) -> None:
        key = (ranks.n, device_type)
        if key not in self._pools:
            self._pools[key] = Pool(ranks.n, _launch(item, device_type))
        pool = self._pools[key]
        if not _is_wanted_later(item, ranks.n):
            item.addfinalizer(partial(self._retire, ranks.n))
        try:
            results = pool.run(Job(item.nodeid, item.funcargs["tmp_path"]), ranks.timeout)  # type: ignore[arg-type]
        finally:
            for rank, text in enumerate(pool.output()):
                for line in text.splitlines():
                    print(f"[rank {rank}] {line}")
            if not pool.reusable:
                self._pools.pop(key).close()
        if results:
            _report(results, ranks.n)


def _is_wanted_later(item: pytest.Item, size: int) -> bool:
    items = item.session.items
    later = items[items.index(item) + 1 :] if item in items else []
    markers = (other.get_closest_marker("ranks") for other in later)
    return any(m and size in (*m.args[:1], m.kwargs.get("n")) for m in markers)


def _launch(item: pytest.Item, device_type: str) -> Launch:
    marked = [other for other in item.session.items if other.get_closest_marker("ranks")]
    invocation = item.config.invocation_params
    return Launch(
        device_type=device_type,
        args=tuple(map(str, invocation.args)),
        cwd=str(invocation.dir),
        sys_path=tuple(map(os.path.abspath, sys.path)),
        files=tuple(dict.fromkeys(str(other.path) for other in [*marked, item])),
        sim=sim.is_enabled(),
        share_device=item.config.option.modestack_share_device,
    )


def _report(results: list[RankResult], size: int) -> None:
    # Causes before effects: a death makes the other ranks' collectives fail.
    results.sort(key=lambda result: get_args(Outcome).index(result.outcome))
    first = results[0]
    if first.outcome == "skipped":
        pytest.skip(first.text)
    if first.outcome == "xfailed":
        pytest.xfail(first.text)
    parts = [f"rank {rank} of {size} {outcome}:\n{text}" for outcome, rank, text in results]
    pytest.fail("\n\n".join(parts), pytrace=False)
