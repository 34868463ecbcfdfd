import zlib

import pytest
import torch

import modestack as ms
from modestack._patches.gate_rules import GATE_RULES
from modestack._torch import gates

pytest_plugins = ["modestack.testing.plugin", "pytester"]
pytest.register_assert_rewrite("helpers")


def pytest_addoption(parser):
    text = "run every test with the extension on, installed or not, and fail if it cannot be had"
    parser.addoption("--native", action="store_true", help=text)


def pytest_configure(config):
    # Tests on more ranks than there are devices stay on the accelerator.
    config.option.modestack_share_device = True
    if config.option.native and (reason := gates.why_off()):
        raise pytest.UsageError(f"--native: {reason}")


def pytest_runtest_setup(item):
    """The gates need nothing else of `install()`. An earlier `uninstall()` has turned them off."""
    if item.config.option.native:
        gates.turn_on(GATE_RULES)


def pytest_ignore_collect(collection_path):
    """Some tests need an accelerator: a real one, or `--modestack-device=sim`."""
    needs_one = any(collection_path.match(f"{name}/test_*.py") for name in ("accelerator", "sim"))
    if needs_one and not torch.accelerator.is_available():
        return True


def pytest_itemcollected(item):
    """Marks the tests that are worth running again on another device."""
    if {"ms_device", "ms_mesh"} & set(item.fixturenames) or item.path.parent.name == "sim":
        item.add_marker("on_device")
    # `make test` has time for a quarter of the sharded layers on sim, and for all that is there
    # for an accelerator's sake.
    is_layer = item.path.parent.name in ("attention", "fallback", "moves", "ops", "spatial")
    if is_layer and zlib.crc32(item.name.encode()) % 4:
        item.add_marker("slow_on_sim")


@pytest.fixture(autouse=True)
def _no_default_left():
    yield
    ms.set_default_device(None)
    # A guard that is left out of order turns off tensor subclasses for good, and later tests crash.
    assert not torch._C._dispatch_tls_is_dispatch_key_excluded("Python")


@pytest.fixture
def installed():
    ms.install()
    yield
    ms.uninstall()


@pytest.fixture(params=["plain", "installed"])
def either(request):
    """Runs the test without `install()` and with it."""
    if request.param == "installed":
        request.getfixturevalue("installed")
