import os

import pytest


@pytest.fixture(scope="session")
def transformers():
    """Importing it takes seconds, which collecting the quick tests should not pay."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # On a GPU it would download its own kernels.
    return pytest.importorskip("transformers")
