import pytest
import torch

import modestack as ms


@pytest.fixture
def default(ms_device):
    """The accelerator, set as the default device."""
    if ms_device.type == "cpu":
        pytest.skip("needs an accelerator")
    ms.set_default_device(ms_device)
    yield ms_device
    ms.set_default_device(None)


@pytest.fixture
def as_on_cpu(default):
    """Checks that `function()` gives the values that it gives with no default, and returns them."""

    def check(function):
        with ms.suspend_all():
            expected = function()
        actual = function()
        torch.testing.assert_close(actual, expected, check_device=False)
        return actual

    return check
