import importlib.util
import os

import pytest

import modestack as ms
from modestack._torch.gates import EXTENSION


@pytest.fixture(autouse=True)
def _needs_the_extension():
    """A failed self-check is no reason to skip. With `--native`, nor is a missing extension."""
    if importlib.util.find_spec(EXTENSION) is None:
        pytest.skip("the extension is not built: run `make extension`")
    if os.environ.get("MODESTACK_NATIVE") == "0":
        pytest.skip("MODESTACK_NATIVE is 0")
    yield
    ms.uninstall()
