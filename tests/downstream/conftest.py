import pytest


@pytest.fixture(scope="session")
def transformers():
    """Importing it takes seconds, which collecting the quick tests should not pay."""
    return pytest.importorskip("transformers")
