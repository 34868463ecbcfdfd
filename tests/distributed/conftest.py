import contextlib

import pytest

import modestack as ms


@pytest.fixture(autouse=True)
def _references_on_the_device(request):
    """One process's answer, and the models that give it, are made on the mesh's device too."""
    from helpers.ranks import DEVICE  # This file is loaded before sim is turned on.

    wanted = DEVICE != "cpu" and request.path.parent.name != "async"
    with ms.device(DEVICE) if wanted else contextlib.nullcontext():
        yield
