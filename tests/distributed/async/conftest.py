import pytest

from helpers.late_rank import WAYS, Late


@pytest.fixture(scope="module")
def late(ms_mesh):
    return Late(ms_mesh)


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]
