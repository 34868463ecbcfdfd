"""`disable`, and what `with ms.use(...) as` gives."""

import threading

import pytest
import torch

import modestack as ms
from helpers.sample_modes import OwnEnter, PlainScale, Scale, Shift, lands_on, modes_on, raw_stack


def test_disable_takes_instances_classes_or_everything():
    modes = [Scale(), PlainScale(), Scale(), Shift(), OwnEnter()]
    handles = [ms.enable(mode) for mode in [*modes, modes[3]]]
    ms.disable(modes[3], Shift())
    assert modes_on() == [*modes[:3], modes[4]]
    ms.disable(Scale)
    assert modes_on() == [modes[1], modes[4]]
    ms.disable()
    for handle in handles:
        handle.remove()
    assert raw_stack() == []


def test_disable_leaves_scopes_the_default_and_other_threads_alone():
    ms.set_default_device("meta")
    with Scale() as mode:
        ms.enable(mode)
        thread = threading.Thread(target=ms.disable)
        thread.start()
        thread.join()
        assert modes_on() == [mode, mode]
        with ms.suspend_all():
            ms.disable()
        assert (modes_on(), lands_on()) == ([mode], "meta")


def test_disable_refuses_what_is_not_a_mode_and_removes_nothing():
    with ms.enable(mode := Scale()):
        with pytest.raises(TypeError, match="not a mode"):
            ms.disable(mode, "Scale")
        assert modes_on() == [mode]


def test_use_gives_its_last_mode_in_compiled_code_too():
    def function():
        with ms.use(first, last) as mode:
            return torch.ones(1) + mode.factor

    first, last = Scale(2), Scale(5)
    assert function() == torch.compile(function, fullgraph=True, backend="eager")() == 15
    with ms.use(plain := PlainScale()) as mode, ms.use() as nothing:
        assert (mode, nothing) == (plain, None)
