"""The pytest plugin. Switch it on with ``-p modestack.testing.plugin`` or ``pytest_plugins``."""

from typing import TYPE_CHECKING

import pytest

from modestack.testing import _ranks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_POOLS = pytest.StashKey[_ranks.Pools]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ranks(n, timeout=60): run the test and its fixtures on n processes"
    )
    config.stash[_POOLS] = pools = _ranks.Pools()
    config.add_cleanup(pools.close)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    ranks = _ranks.wanted_by(item)
    if ranks and _ranks.MESH not in item.config.stash:
        item.config.stash[_POOLS].take_over(item, ranks, "cpu")


@pytest.fixture(scope="session")
def ms_mesh(pytestconfig: pytest.Config) -> "DeviceMesh":
    """A one-dimensional mesh over the processes of a test marked ``ranks(n)``."""
    if _ranks.MESH not in pytestconfig.stash:
        pytest.fail("ms_mesh needs @pytest.mark.ranks(n) on the test", pytrace=False)
    return pytestconfig.stash[_ranks.MESH]
