"""The ways in which plain torch corrupts its stack, and what should happen instead."""

import threading

import pytest
import torch
from torch import set_default_device as imported_before_install
from torch.overrides import BaseTorchFunctionMode
from torch.utils._device import DeviceContext

import modestack as ms
from helpers.sample_modes import Idle, PlainScale, Scale, lands_on, modes_on, raw_stack


@pytest.fixture(params=["ours", "ours, torch's scope", "torch's", "imported earlier"])
def setter_and_scope(request):
    """A setter and a device scope."""
    if request.param.startswith("ours"):
        return ms.set_default_device, ms.device if request.param == "ours" else torch.device
    request.getfixturevalue("installed")
    setter = torch.set_default_device if request.param == "torch's" else imported_before_install
    return setter, torch.device


def test_a_bad_device_leaves_the_default(setter_and_scope):
    set_default, _ = setter_and_scope
    set_default("meta")
    with pytest.raises(RuntimeError, match="bad"):
        set_default("bad")
    assert lands_on() == "meta"


def test_the_default_can_be_set_inside_a_scope(setter_and_scope):
    set_default, scope = setter_and_scope
    set_default("cpu")
    with scope("cpu"):
        set_default("cpu")
    assert [entry.device.type for entry in raw_stack()] == ["cpu"]


def test_a_scope_does_not_get_stuck(setter_and_scope):
    set_default, scope = setter_and_scope
    with scope("meta"):
        set_default("cpu")
        assert lands_on() == "meta"
    set_default(None)
    assert (lands_on(), raw_stack()) == ("cpu", [])


@pytest.mark.parametrize("make", [Scale, PlainScale])
def test_a_users_mode_stays(setter_and_scope, make):
    set_default, scope = setter_and_scope
    with make(3):
        with scope("cpu"):
            set_default("cpu")
        assert torch.ones(1) == 3
    assert torch.ones(1) == 1


def test_the_device_stays_in_slot_0(setter_and_scope):
    set_default, _ = setter_and_scope
    set_default("cuda")
    with BaseTorchFunctionMode():
        set_default("cpu")
        assert lands_on() == "cpu"
        inside = raw_stack()
    for stack, size in [(inside, 2), (raw_stack(), 1)]:
        assert isinstance(stack[0], DeviceContext)
        assert (stack[0].device.type, len(stack)) == ("cpu", size)


def test_device_scopes_can_be_left_in_any_order():
    outer, inner = ms.device("cpu"), ms.device("meta")
    outer.__enter__()
    inner.__enter__()
    outer.__exit__(None, None, None)
    assert lands_on() == "meta"
    inner.__exit__(None, None, None)
    assert raw_stack() == []


def test_the_setter_returns_the_old_default_not_the_scopes_device():
    assert ms.set_default_device("cuda:1") is None
    with ms.device("meta"):
        assert ms.set_default_device(torch.device("cpu")) == torch.device("cuda:1")
    assert ms.set_default_device(None) == torch.device("cpu")


def test_the_innermost_scope_wins_be_it_ours_or_torchs(either):
    with torch.device("meta"):
        with ms.device("cpu"):
            assert lands_on() == ms.get_default_device().type == "cpu"
            with torch.device("meta"):
                assert lands_on() == ms.get_default_device().type == "meta"
            assert lands_on() == torch.get_default_device().type == "cpu"
        assert lands_on() == "meta"
    assert raw_stack() == []


def test_a_scope_is_reusable_and_reentrant_across_threads():
    scope, seen = ms.device("meta"), []

    def elsewhere():
        seen.append(lands_on())
        with scope:
            seen.append(lands_on())

    with scope, ms.device("cpu"), scope:
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        seen.append(lands_on())
    assert (seen, raw_stack()) == (["cpu", "meta", "meta"], [])


def test_the_getter_starts_no_backend():
    ms.set_default_device("cuda")
    assert ms.get_default_device().type == "cuda"
    ms.set_default_device("cuda:3")
    assert ms.get_default_device() == torch.device("cuda:3")


def library_that_borrows_the_default():
    saved = torch.get_default_device()
    torch.set_default_device("cpu")
    torch.set_default_device(saved)


@pytest.mark.parametrize("make", [Scale, PlainScale])
def test_a_library_that_saves_sets_and_restores_does_no_harm(either, make):
    ms.set_default_device("meta")
    with ms.use(make()), Idle():
        before = modes_on()
        library_that_borrows_the_default()
        assert (lands_on(), modes_on()) == ("meta", before)
        with ms.device("meta"), torch.device("meta"):
            library_that_borrows_the_default()
            assert (lands_on(), modes_on()) == ("meta", before)
    assert ms.set_default_device(None).type == "meta"
    assert raw_stack() == []


@pytest.mark.parametrize("default", [None, "cpu"])
def test_such_a_library_does_not_turn_a_scope_into_the_default(installed, default):
    ms.set_default_device(default)
    with ms.device("meta"):
        library_that_borrows_the_default()
        library_that_borrows_the_default()
        assert lands_on() == "meta"
    assert lands_on() == "cpu"


def test_torchs_setter_is_adopted_and_our_scopes_kept():
    with ms.device("cpu"), Scale(3):
        torch.set_default_device("meta")
        with Idle():
            assert torch.ones(1) == 3
    assert lands_on() == torch.get_default_device().type == "meta"
    with PlainScale(2):
        torch.set_default_device(None)
        assert torch.ones(1) == 2
    assert raw_stack() == []


def test_a_default_that_torch_set_first_is_ours_to_change():
    torch.set_default_device("meta")
    with ms.device("cpu"):
        assert lands_on() == "cpu"
    assert ms.set_default_device(None).type == "meta"
    assert (raw_stack(), torch.get_default_device().type) == ([], "cpu")


def test_torchs_own_context_can_be_entered_around_and_inside_ours():
    ms.set_default_device("cpu")
    with DeviceContext("meta"):
        ms.check()
        with ms.device("cpu"):
            assert lands_on() == "cpu"
        assert lands_on() == "meta"
    with ms.use(DeviceContext("meta")):
        assert lands_on() == "meta"
    assert ms.set_default_device(None).type == "cpu"
    assert raw_stack() == []


def test_a_subclass_handler_may_open_a_device_scope():
    class Making(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with ms.device("meta"), Idle():
                ms.check()
                return lands_on()

    x = torch.ones(1).as_subclass(Making)
    ms.set_default_device("cpu")
    with Idle():
        assert x.sin() == "meta"
    ms.check()
    torch.set_default_device(None)
    assert raw_stack() == []


def test_a_scopes_device_that_is_set_after_the_scope_becomes_the_default(installed):
    with torch.device("meta"):
        device = torch.get_default_device()
    for _ in range(2):
        torch.set_default_device(device)
        assert lands_on() == "meta"


@pytest.mark.parametrize("old", [None, "cpu", "meta"])
@pytest.mark.parametrize("new", [None, "meta"])
def test_torchs_setter_compiles_without_a_graph_break(installed, old, new):
    @torch.compile(fullgraph=True, backend="eager")
    def function(x):
        torch.set_default_device(new)
        return x + 1

    torch.compiler.reset()
    x = torch.ones(1)
    for _ in range(2):
        torch.set_default_device(old)
        with Idle() as mode:
            assert (function(x), lands_on(), modes_on()) == (2, new or "cpu", [mode])
        assert len(raw_stack()) == (new is not None)
        assert ms.set_default_device(None) == (new and torch.device(new))


def test_torchs_setter_applies_at_once_where_the_graph_may_break(installed):
    def function():
        torch.set_default_device(None)
        return torch.ones(1)

    torch.compiler.reset()
    torch.set_default_device("meta")
    assert torch.compile(function, backend="eager")().device.type == "cpu"


def test_torchs_setter_in_compiled_code_leaves_an_open_scope_in_force(installed):
    torch.compiler.reset()
    with ms.device("cpu"):
        torch.compile(lambda: torch.set_default_device("meta"), backend="eager")()
        assert lands_on() == "cpu"
    assert lands_on() == "meta"
