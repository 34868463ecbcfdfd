"""`use`, `enable`, `suspend`, and looking at the stack."""

import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import BaseTorchFunctionMode

import modestack as ms
from helpers.sample_modes import (
    Descending,
    Idle,
    PlainScale,
    Scale,
    Shift,
    lands_on,
    modes_on,
    raw_stack,
)


class Logged(PlainScale):
    def __init__(self, log, fails=None, swallows=False):
        super().__init__()
        self.log, self.fails, self.swallows = log, fails, swallows

    def __enter__(self):
        self.log.append("enter")
        super().__enter__()
        if self.fails == "enter":
            raise OSError
        return self

    def __exit__(self, kind, error, traceback):
        self.log.append(f"exit {kind and kind.__name__}")
        if self.fails == "exit":
            raise OSError
        super().__exit__(kind, error, traceback)
        return self.swallows


def test_later_modes_go_on_top():
    with ms.use(PlainScale(2), Shift(1), Scale(10)):
        assert torch.ones(1) == 30


def test_one_instance_entered_twice_applies_twice():
    for mode in (Scale(2), PlainScale(2)):
        with mode, ms.use(mode, mode):
            assert torch.ones(1) == 8


def test_leaving_a_use_removes_that_entry_of_an_instance_and_no_other():
    mode, between = PlainScale(), Idle()
    with mode, between:
        with ms.use(mode):
            assert modes_on() == [mode, between, mode]
        assert modes_on() == [mode, between]


def test_below_means_under_the_lowest_match_or_else_on_top():
    first, second, plain, a, b = Scale(), Scale(), PlainScale(), Idle(), Idle()
    with ms.device("meta"), plain, first, second:
        for below, expected in [
            (Scale, [plain, a, b, first, second]),
            (second, [plain, first, a, b, second]),
            (PlainScale, [a, b, plain, first, second]),
            (Shift, [plain, first, second, a, b]),
        ]:
            with ms.use(a, b, below=below):
                assert (modes_on(), lands_on()) == (expected, "meta")
    assert raw_stack() == []


@pytest.mark.parametrize("last", [PlainScale, lambda factor: Logged([])])
def test_modes_put_below_another_keep_their_order(last):
    with Scale(5), ms.use(Scale(2), last(3), below=Scale):
        assert [mode.factor for mode in modes_on()] == [2, 3, 5]


def test_enable_as_a_block_removes_the_mode_at_its_end():
    log = []
    with Scale() as scoped, pytest.raises(KeyError), ms.enable(mode := Logged(log)) as handle:
        assert modes_on() == [mode, scoped]
        raise KeyError
    handle.remove()
    assert (log, raw_stack()) == (["enter", "exit KeyError"], [])


@ms.device("meta")
@ms.use(Scale(2))
class Decorated(nn.Module):
    def __init__(self):
        super(Decorated, self).__init__()  # noqa: UP008
        self.device, self.value = lands_on(), torch.ones(1, device="cpu").item()


def test_a_decorated_class_stays_a_class_and_is_built_in_the_scope():
    @ms.device("meta")
    class Inheriting(nn.Linear):
        pass

    @ms.device("meta")
    class Made(tuple):
        def __new__(cls, size):
            return super().__new__(cls, [torch.ones(size)])

    built = pickle.loads(pickle.dumps(Decorated()))
    assert (type(built), built.device, built.value) == (Decorated, "meta", 2)
    assert isinstance(Inheriting(1, 1), Inheriting) and Inheriting(1, 1).weight.is_meta
    assert Made(1)[0].is_meta and raw_stack() == []


def test_wrapping_a_class_that_already_has_its_name_leaves_it_alone():
    class Local(nn.Linear):
        pass

    for cls in (nn.Linear, Local, type("Unnamed", (nn.Linear,), {})):
        assert ms.device("meta")(cls)(1, 1).weight.is_meta
        assert not cls(1, 1).weight.is_meta


def test_enabled_modes_go_above_the_device_and_below_every_scope():
    first, second, scoped, plain = Idle(), PlainScale(), Scale(), PlainScale()
    with ms.device("meta"), scoped, plain:
        handles = [ms.enable(first), ms.enable(second)]
        assert modes_on() == [first, second, scoped, plain]
        assert raw_stack()[0].device.type == "meta"
    assert modes_on() == [first, second]
    for handle in handles * 2:
        handle.remove()
    assert raw_stack() == []


def test_use_and_enable_run_a_modes_own_enter_and_exit_but_suspend_and_restore_do_not():
    log = []
    with pytest.raises(KeyError), ms.use(Logged(log)):
        with ms.suspend(Logged), ms.snapshot().restore():
            pass
        raise KeyError
    ms.enable(Logged(log)).remove()
    assert log == ["enter", "exit KeyError", "enter", "exit None"]


def test_a_modes_own_exit_may_swallow_the_exception():
    with ms.use(Logged([], swallows=True)):
        raise KeyError
    assert raw_stack() == []


@pytest.mark.parametrize("fails", ["enter", "exit"])
def test_a_mode_that_fails_to_enter_or_exit_leaves_nothing(fails):
    log = []
    with pytest.raises(OSError), ms.use(Logged(log), Idle(), Logged([], fails)):
        pass
    assert (log, raw_stack()) == (["enter", "exit OSError"], [])


def test_a_mode_that_opens_scopes_in_its_enter_takes_them_along():
    class Bundle(Idle):
        def __enter__(self):
            self.device = ms.device("meta")
            self.device.__enter__()
            return super().__enter__()

        def __exit__(self, *exception):
            super().__exit__(*exception)
            self.device.__exit__(*exception)

    handle = ms.enable(Bundle())
    assert lands_on() == "meta"
    handle.remove()
    assert raw_stack() == []


def test_suspended_modes_come_back_in_their_places():
    a, b, c, d = Scale(), PlainScale(), Shift(), Scale()
    with ms.device("meta"), a, b, c, d:
        for selectors, left in [((Scale,), [b, c]), ((d, PlainScale), [a, c]), ((), [a, b, c, d])]:
            with ms.suspend(*selectors):
                assert (modes_on(), lands_on()) == (left, "meta")
            assert modes_on() == [a, b, c, d]
        with ms.suspend(Scale), Scale(7) as opened_inside:
            assert modes_on() == [b, c, opened_inside]


def test_suspend_all_empties_the_stack():
    ms.set_default_device("meta")
    with Scale(), PlainScale(), torch.device("meta"):
        before = ms.stack()
        with ms.suspend_all():
            assert (raw_stack(), torch.get_default_device().type) == ([], "cpu")
        assert ms.stack() == before


def test_the_default_and_enabled_modes_outlast_a_suspension():
    ms.set_default_device("cpu")
    with ms.suspend_all():
        assert ms.set_default_device("meta").type == "cpu"
        handle = ms.enable(mode := Idle())
    assert (lands_on(), modes_on()) == ("meta", [mode])
    with ms.suspend(mode):
        handle.remove()
    assert modes_on() == []


def test_find_gives_the_innermost_active_instance():
    outer, inner, plain = Scale(), Scale(), PlainScale()
    with outer, plain, inner:
        assert (ms.find(Scale), ms.find(PlainScale), ms.find(Shift)) == (inner, plain, None)
        with ms.suspend(inner):
            assert ms.find(ms.Mode) is outer


def test_the_stack_prints_as_a_table_with_places():
    with ms.device("meta"), Scale(), ms.use(PlainScale()), BaseTorchFunctionMode():
        layers = ms.stack()
    assert [__file__ in (layer.opened_at or "") for layer in layers] == [True, True, True, False]
    names = [line.split()[1] for line in str(layers).splitlines()[1:]]
    assert names == ["DeviceContext('meta')", "Scale", "PlainScale", "BaseTorchFunctionMode"]


def test_explain_lists_the_layers_that_a_call_passes_from_the_top():
    def passed(func):
        return [type(layer.mode).__name__ for layer in ms.explain(func)]

    with ms.device("cpu"), Scale(), PlainScale(), Descending(), Shift():
        assert passed(torch.ones) == ["Shift", "PlainScale", "Scale", "PinnedDevice"]
        assert passed(F.linear) == ["PlainScale"]
        assert passed(F.layer_norm) == ["Descending", "PlainScale"]


@pytest.mark.parametrize(
    ("attempt", "kind", "says"),
    [
        (lambda: ms.device("gpu"), RuntimeError, "gpu"),
        (lambda: ms.device("auto"), ValueError, "set_default_device"),
        (lambda: ms.device(None), TypeError, "not a device"),
        (lambda: ms.set_default_device(1.5), TypeError, "not a device"),
        (lambda: ms.use(Idle(), "meta"), TypeError, "not a mode"),
        (lambda: ms.use(Scale), TypeError, r"an instance, Scale\(\)"),
        (lambda: ms.use(Idle(), below=int), TypeError, "not a mode"),
        (lambda: ms.enable(object()), TypeError, "not a mode"),
        (lambda: ms.suspend("Scale"), TypeError, "not a mode"),
        (lambda: ms.find(3), TypeError, "not a mode"),
        (lambda: ms.explain("linear"), TypeError, "not a function"),
        (lambda: ms.isolated(3), TypeError, "not callable"),
        (lambda: ms.device("meta").__exit__(None, None, None), ms.StackError, "never entered"),
        (lambda: Scale().__exit__(None, None, None), ms.StackError, "never entered"),
        (lambda: ms.use(Idle()).__exit__(None, None, None), ms.StackError, "never entered"),
        (lambda: ms.suspend().__exit__(None, None, None), ms.StackError, "never entered"),
    ],
)
def test_bad_input_gets_a_clear_error_and_changes_nothing(attempt, kind, says):
    ms.set_default_device("meta")
    with Scale(), PlainScale():
        before = raw_stack()
        with pytest.raises(kind, match=says):
            attempt()
        assert raw_stack() == before


def test_a_scope_cannot_be_left_on_another_thread():
    handle = ms.enable(Idle())
    with ms.device("meta") as _, ThreadPoolExecutor(1) as pool, Scale() as mode:
        for leave in (lambda: mode.__exit__(None, None, None), handle.remove):
            with pytest.raises(ms.StackError, match="another thread"):
                pool.submit(leave).result()
        assert len(modes_on()) == 2
    handle.remove()
    assert raw_stack() == []


@pytest.mark.parametrize("make", [lambda: ms.device("cpu"), Idle, lambda: ms.use(PlainScale())])
def test_an_exit_repairs_a_stack_that_someone_emptied_then_raises(make):
    ms.set_default_device("meta")
    with Scale() as mode:
        with pytest.raises(ms.StackError, match=r"opened at .*test_scopes.py:\d+.*had gone"):
            with make():
                while raw_stack():
                    torch._C._pop_torch_function_stack()
        assert (lands_on(), modes_on()) == ("meta", [mode])
        ms.check()


def test_an_exit_moves_a_displaced_device_back():
    intruder = PlainScale()
    with pytest.raises(ms.StackError, match="slot 1"), ms.device("meta"):
        pinned = torch._C._pop_torch_function_stack()
        intruder.__enter__()
        torch._C._push_on_torch_function_stack(pinned)
        with pytest.raises(ms.StackError, match="slot 1"):
            ms.check()
    assert raw_stack() == [intruder]
    intruder.__exit__(None, None, None)


def test_corruption_does_not_hide_the_exception_on_its_way_out():
    with pytest.raises(KeyError) as caught, ms.device("meta"):
        torch._C._pop_torch_function_stack()
        raise KeyError
    assert "StackError" in caught.value.__notes__[0]
    assert raw_stack() == []


def test_check_finds_a_popped_device_and_setting_the_default_puts_it_back():
    ms.set_default_device("meta")
    torch._C._pop_torch_function_stack()
    with pytest.raises(ms.StackError, match=r"DeviceContext for 'meta', from .*test_scopes.py"):
        ms.check()
    ms.set_default_device("meta")
    ms.check()
    assert lands_on() == "meta"


def test_scopes_leave_memory_flat():
    def churn(count):
        previous = ms.device("cpu")
        previous.__enter__()
        for _ in range(count // 4):
            with ms.device("meta"), Idle(), ms.suspend(Idle):
                pass
            scope = ms.device("cpu")  # overlaps the one before, so is left out of order
            scope.__enter__()
            previous.__exit__(None, None, None)
            previous = scope
        previous.__exit__(None, None, None)
        gc.collect()
        return len(gc.get_objects())

    before = churn(400)
    assert churn(20_000) - before < 100


@pytest.mark.parametrize("make", [Scale, PlainScale])
@pytest.mark.parametrize("opener", [lambda mode: mode, ms.use])
def test_a_closed_scope_keeps_no_mode_alive(make, opener):
    ms.set_default_device("cpu")
    mode = make()
    watch = weakref.ref(mode)
    gc.disable()
    try:
        with Idle():
            with opener(mode), ms.device("cpu"), ms.suspend(), Shift():
                torch.ones(1)
            del mode
            assert watch() is None
    finally:
        gc.enable()


def test_an_exit_notices_a_device_that_was_popped_before_the_scope_opened():
    ms.set_default_device("meta")
    torch._C._pop_torch_function_stack()
    with pytest.raises(ms.StackError, match="default device 'meta'"), Idle():
        pass
    assert lands_on() == "meta"


def test_a_device_scope_can_be_suspended():
    scope = ms.device("meta")
    with scope:
        for selector in (scope, ms.device, ms.stack()[0].mode):
            with ms.suspend(selector):
                assert lands_on() == "cpu"


def test_enable_and_decorators_name_the_users_file():
    handle = ms.enable(Idle())
    layers = ms.use(Idle())(ms.device("meta")(ms.stack))()
    handle.remove()
    assert [layer.opened_at.rpartition(":")[0] for layer in layers] == [__file__] * 3


def test_suspend_all_refuses_an_argument_under_its_own_name():
    with pytest.raises(TypeError, match=r"^suspend_all"):
        ms.suspend_all(print)


def test_dataclass_must_come_before_a_scope_decorates_the_class():
    @ms.device("meta")
    @dataclasses.dataclass
    class Right:
        weight: torch.Tensor = dataclasses.field(default_factory=lambda: torch.ones(1))

    @dataclasses.dataclass
    @ms.device("meta")
    class Wrong:
        size: int = 1

    assert Right().weight.is_meta
    with pytest.raises(TypeError, match="write it below"):
        Wrong()
