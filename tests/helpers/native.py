"""Running the same code with the extension off and on."""

from contextlib import contextmanager
from unittest.mock import patch

import modestack as ms
from helpers.sample_modes import Idle
from modestack._dispatch import mode_group


@contextmanager
def idle_stack(native, device="cpu"):
    """A default device, and a mode that handles nothing."""
    ms.install(native=native)
    ms.set_default_device(device)
    try:
        with Idle():
            yield
    finally:
        ms.set_default_device(None)
        ms.uninstall()


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error), str(error), getattr(error, "__notes__", None)


def off_and_on(function, device="cpu"):
    """What `function` returns or raises the second time: a gate passes no function's first call."""
    found = []
    for native in (False, True):
        with idle_stack(native, device):
            outcome(function)
            found.append(outcome(function))
    return found


def hops(function):
    """How many of `function`'s calls leave C++ only for a group to pass them on, the second time.

    A profiler could not count them: under one, Python binds each method before it calls it.
    """
    function()
    passed, pass_on = [], mode_group.pass_on
    with patch.object(mode_group, "pass_on", lambda *call: passed.append(1) or pass_on(*call)):
        function()
    return len(passed)
