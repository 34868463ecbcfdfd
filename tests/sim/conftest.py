import pytest


@pytest.fixture
def device(ms_device):
    """sim, or the real accelerator that sim is meant to behave like."""
    if ms_device.type == "cpu":
        pytest.skip("needs an accelerator")
    return ms_device
