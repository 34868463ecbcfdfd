import pytest

import modestack as ms


@pytest.fixture
def installed():
    ms.install()
    yield
    ms.uninstall()


@pytest.fixture(params=[False, True], ids=["not installed", "installed"])
def installed_or_not(request):
    if request.param:
        request.getfixturevalue("installed")
