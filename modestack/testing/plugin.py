"""The pytest plugin. Switch it on with ``-p modestack.testing.plugin`` or ``pytest_plugins``."""

from typing import TYPE_CHECKING, Literal
from unittest import SkipTest

import pytest
import torch
from _pytest.skipping import xfailed_key

from modestack.testing import _capabilities, _devices, _unittest
from modestack.testing._ranks.marker import MESH, Pools, Ranks, wanted_by

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter
    from torch.distributed.device_mesh import DeviceMesh

pytest_plugins = ["modestack.testing._leaks"]

_POOLS = pytest.StashKey[Pools]()
_MOVED_TO_CPU = "modestack_moved_to_cpu"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("modestack")
    group.addoption(
        "--modestack-share-device",
        action="store_true",
        help="put all the ranks of a test on the accelerator's first device",
    )
    group.addoption(
        "--modestack-device",
        action="append",
        default=[],
        metavar="TYPE",
        help="test on this device type only; 'sim' enables the simulated one. May be repeated.",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "ranks(n, timeout=60): run the test and its fixtures on n processes",
        "requires_capability(*names): skip unless the test's device supports them all",
    ):
        config.addinivalue_line("markers", marker)
    config.stash[_POOLS] = pools = Pools()
    config.add_cleanup(pools.close)
    if "sim" in config.option.modestack_device:
        try:
            _devices.enable_sim()
        except RuntimeError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_sessionstart(session: pytest.Session) -> None:
    present = _devices.present_types()
    for name in session.config.option.modestack_device:
        if name not in present:
            choices = ", ".join(dict.fromkeys([*present, "sim"]))
            raise pytest.UsageError(
                f"--modestack-device={name}: not present. Choose from {choices}."
            )


def _device_types(config: pytest.Config) -> list[str]:
    """cpu first, so the last is the accelerator if one is in use."""
    chosen = config.option.modestack_device
    return [name for name in _devices.present_types() if name in chosen or not chosen]


def _names_in(parametrize: pytest.Mark) -> list[str]:
    names = parametrize.args[0] if parametrize.args else parametrize.kwargs["argnames"]
    return names.replace(",", " ").split() if isinstance(names, str) else list(names)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    markers = metafunc.definition.iter_markers("parametrize")
    by_hand = any("ms_device" in _names_in(marker) for marker in markers)
    if "ms_device" not in metafunc.fixturenames or by_hand:
        return
    # pytest reorders tests around a wide parameter, so make it wide only for a wide fixture.
    users = (f for fixtures in metafunc._arg2fixturedefs.values() for f in fixtures)
    is_shared = any("ms_device" in f.argnames and f.scope != "function" for f in users)
    scope: Literal["session", "function"] = "session" if is_shared else "function"
    metafunc.parametrize("ms_device", _device_types(metafunc.config), indirect=True, scope=scope)


# The order is pytest's default: after skip marks, and before the runner sets anything up.
def pytest_runtest_setup(item: pytest.Item) -> None:
    ranks = wanted_by(item)
    device_type = _device_type_for(item, ranks)
    _capabilities.device_under_test = device_type
    if MESH in item.config.stash:  # We are a rank, and the parent has done the rest.
        return
    _admit(item, device_type, on_ranks=ranks is not None)
    if ranks:
        if not _has_devices(item.config, device_type, ranks.n):
            pytest.skip(f"{ranks.n} ranks need {ranks.n} {device_type} devices")
        item.config.stash[_POOLS].take_over(item, ranks, device_type)


def pytest_runtest_teardown() -> None:
    _capabilities.device_under_test = None


def pytest_terminal_summary(terminalreporter: "TerminalReporter") -> None:
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    moved = [kind for r in reports for name, kind in r.user_properties if name == _MOVED_TO_CPU]
    if moved:
        terminalreporter.write_line(
            f"modestack: {len(moved)} of the tests marked ranks ran on cpu with gloo, for want of "
            f"enough {moved[0]} devices or of a backend. See --modestack-share-device.",
            yellow=True,
        )


def _device_type_for(item: pytest.Item, ranks: Ranks | None) -> str:
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if "ms_device" in params:
        return torch.device(params["ms_device"]).type
    best = _device_types(item.config)[-1]
    if ranks and not _has_devices(item.config, best, ranks.n):
        # A test's properties travel in its reports, and so reach the summary under xdist too.
        item.user_properties.append((_MOVED_TO_CPU, best))
        return "cpu"
    return best


def _has_devices(config: pytest.Config, device_type: str, count: int) -> bool:
    if device_type == "cpu":
        return True
    has_backend = _capabilities.supports(device_type, _capabilities.Capability.DISTRIBUTED_BACKEND)
    enough = config.option.modestack_share_device or torch.accelerator.device_count() >= count
    return bool(has_backend and enough)


def _admit(item: pytest.Item, device_type: str, on_ranks: bool) -> None:
    names = _unittest.required_by(getattr(item, "cls", None), getattr(item, "function", None))
    try:
        for marker in item.iter_markers("requires_capability"):
            _capabilities.check_names((*marker.args, *marker.kwargs.items()))
            names += marker.args
        if on_ranks and device_type != "cpu":
            names.append(_capabilities.Capability.DISTRIBUTED_BACKEND)
        _capabilities.admit(names, device_type)
    except SkipTest as refusal:
        raise pytest.skip.Exception(str(refusal), _use_item_location=True) from None
    except (_capabilities.CapabilityError, TypeError) as mistake:
        item.stash[xfailed_key] = None  # A test that never ran has not failed as expected.
        raise pytest.fail.Exception(str(mistake), pytrace=False) from None


@pytest.fixture(scope="session")
def ms_device(request: pytest.FixtureRequest) -> torch.device:
    """Each device type present in turn, with the current index: equal to its tensors' `.device`."""
    device = torch.device(getattr(request, "param", _device_types(request.config)[-1]))
    if device.index is None and device.type == _devices.accelerator_type():
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


@pytest.fixture(scope="session")
def ms_mesh(pytestconfig: pytest.Config) -> "DeviceMesh":
    """A one-dimensional mesh over the processes of a test marked ``ranks(n)``."""
    if MESH not in pytestconfig.stash:
        pytest.fail("ms_mesh needs @pytest.mark.ranks(n) on the test", pytrace=False)
    return pytestconfig.stash[MESH]
