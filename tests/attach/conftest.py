import pytest

from modestack._carry import attached


@pytest.fixture(autouse=True)
def _nothing_left_attached():
    """A model that is never freed would keep torch's checkpoint patched for the other tests."""
    yield
    for attachment in attached.attachments():
        attachment.remove()
