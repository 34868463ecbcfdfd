import pytest

import modestack as ms


@pytest.fixture(autouse=True)
def _no_default_left():
    yield
    ms.set_default_device(None)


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
