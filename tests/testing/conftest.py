import pytest


@pytest.fixture
def run_pytest(pytester):
    """Runs the files made with `pytester` under the plugin, in this process: it is far quicker."""
    return lambda *args: pytester.runpytest("-p", "modestack.testing.plugin", "-rsfE", *args)
