import torch

pytest_plugins = ["modestack.testing.plugin", "pytester"]


def pytest_ignore_collect(collection_path):
    """tests/sim needs an accelerator: a real one, or `--modestack-device=sim`."""
    if collection_path.match("tests/sim/test_*.py") and not torch.accelerator.is_available():
        return True
