"""Scopes that begin or end while torch holds the stack, and what is kept once they have ended."""

import asyncio
import copy
import dataclasses
import gc
import threading
import weakref

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode, handle_torch_function

import modestack as ms
from helpers.sample_modes import (
    Around,
    Idle,
    OwnEnter,
    PlainScale,
    Scale,
    Spy,
    inside_a_call,
    inside_a_hook,
    lands_on,
    modes_on,
    raw_stack,
)
from modestack.modes import DefaultDtype

X = torch.ones(2)
pop = torch._C._pop_torch_function_stack


def test_handlers_that_open_scopes_leave_each_mode_on_once():
    class Top(ms.Mode):
        @ms.handles(torch.cos)
        def cos(self, call):
            with DefaultDtype(torch.float64):
                return call.proceed()

    with Around(lambda: (ms.device("cpu"), DefaultDtype(torch.float16))) as low, Top() as top:
        X.sin(), X.cos(), X.sin()
        assert modes_on() == [low, top]
    assert raw_stack() == []


def paused_in(scope):
    def steps():
        with scope:
            yield

    generator = steps()
    next(generator)
    return generator


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.mark.parametrize("default", [None, "cpu"])
@pytest.mark.parametrize("where", ["call", "hook", "thread"])
@pytest.mark.parametrize(
    "make",
    [lambda: ms.device("meta"), Scale, lambda: ms.use(Scale()), lambda: ms.use(PlainScale())],
)
def test_a_generator_collected_anywhere_takes_its_scope_along(make, where, default, ms_device):
    ms.set_default_device(default)
    with Idle() as idle:
        close = paused_in(make()).close
        if where == "hook":
            inside_a_hook(close, ms_device)
        else:
            (inside_a_call if where == "call" else on_another_thread)(close)
        assert torch.ones(1).tolist() == [1]
        assert torch.get_default_device().type == ms.get_default_device().type == "cpu"
        assert modes_on() == [idle]
    assert len(raw_stack()) == (default is not None)


@pytest.mark.parametrize("make", [PlainScale, OwnEnter])
def test_someone_elses_mode_collected_in_a_call_goes_at_the_next_change(make):
    inside_a_call(paused_in(ms.use(make())).close)
    with ms.device("cpu"):
        assert len(raw_stack()) == 1
    assert raw_stack() == []


@pytest.mark.parametrize("where", [inside_a_call, on_another_thread])
def test_someone_elses_mode_loses_only_the_scope_that_was_collected(where):
    mode, found = PlainScale(3), []
    with ms.use(mode):
        where(paused_in(ms.use(mode)).close)
        assert [torch.ones(1).item() for _ in range(2)] == [3, 3]
        on_another_thread(ms.use(mode)(lambda: found.append(torch.ones(1).item())))
        assert found == [3]
        with mode:
            assert torch.ones(1).item() == 9
        assert copy.deepcopy(mode).factor == 3
    assert (raw_stack(), vars(mode)) == ([], {"factor": 3})


def test_the_collector_may_close_a_scope_in_the_middle_of_any_change():
    thresholds = gc.get_threshold()
    try:
        for allocations in range(1, 60):
            cycle = [paused_in(ms.device("meta")), paused_in(ms.use(Scale()))]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(gc.get_count()[0] + allocations, 1, 1000)
            with Idle(), ms.suspend(Idle), ms.use(Spy(), Spy()):
                torch.empty(1).sin()
            gc.set_threshold(*thresholds)
            gc.collect(1)
            if raw_stack():
                gc.collect()
            assert (torch.ones(1).tolist(), ms.stack(), raw_stack()) == ([1], (), [])
    finally:
        gc.set_threshold(*thresholds)


@pytest.mark.parametrize("make", [lambda: ms.device("cpu"), Idle, lambda: torch.device("cpu")])
def test_a_mode_enabled_in_a_hook_ends_with_it(make, ms_device):
    handles = []
    with make():
        inside_a_hook(lambda: handles.append(ms.enable(Scale())), ms_device)
    assert raw_stack() == []
    inside_a_hook(lambda: handles.append(modes_on()), ms_device)
    assert handles.pop() == []
    mode = weakref.ref(handles[0]._record.mode)
    handles.pop().remove()
    gc.collect()
    assert mode() is None


@dataclasses.dataclass
class Equal(ms.Mode):
    pass


@dataclasses.dataclass
class PlainEqual(BaseTorchFunctionMode):
    pass


class Incomparable(BaseTorchFunctionMode):
    def __eq__(self, other):
        raise AssertionError("compared")


@pytest.mark.parametrize("make", [Equal, PlainEqual, Incomparable])
def test_modes_are_told_apart_by_identity(make):
    def on():
        return list(map(id, modes_on()))

    first, second, third = make(), make(), make()
    outer = ms.use(first)
    outer.__enter__()
    with ms.use(second), ms.device("cpu"):
        with third, ms.suspend(second):
            assert on() == [id(first), id(third)]
        outer.__exit__(None, None, None)
        assert on() == [id(second)]
    assert not raw_stack()


@pytest.mark.parametrize("make", [Idle, lambda: ms.use(Idle()), lambda: ms.use(PlainScale())])
def test_a_popped_scope_is_kept_only_while_it_can_still_be_left(make):
    kept, dropped = make(), make()
    for scope in (kept, dropped):
        scope.__enter__()
        pop()
    watch = weakref.ref(dropped)
    del scope, dropped
    with ms.device("cpu"):
        pass
    assert watch() is None
    with pytest.raises(ms.StackError, match="had gone"):
        kept.__exit__(None, None, None)
    assert raw_stack() == []


def test_many_tasks_may_each_hold_a_scope():
    async def hold(scope):
        with scope:
            await asyncio.sleep(0)
            return lands_on()

    async def main():
        scopes = [scope for _ in range(600) for scope in (ms.device("meta"), Idle())]
        return await asyncio.gather(*map(hold, scopes))

    assert set(asyncio.run(main())[:-1]) == {"meta"}
    assert raw_stack() == []


@pytest.mark.parametrize("make", [ms.device, torch.device, lambda _: ms.suspend(Scale)])
def test_a_chain_of_tasks_keeps_no_more_than_its_last_scopes(installed, make):
    async def step(remaining):
        if not remaining:
            return done.set_result(sum(watch() is not None for watch in watches))
        with make("cpu") if remaining % 2 else make("meta"):
            scope = ms.stack()[-1].mode if make is torch.device else None
            state = torch._GLOBAL_DEVICE_CONTEXT.modestack_state
            watches.append(weakref.ref(scope or state.records[-1].owner))
            tasks[0] = asyncio.create_task(step(remaining - 1))

    async def main():
        nonlocal done
        done = asyncio.get_running_loop().create_future()
        await step(100)
        await done
        return done.result()

    done, watches, tasks = None, [], [None]
    assert asyncio.run(main()) <= 6


@pytest.mark.parametrize("make", [Idle, Spy, lambda: ms.device("cpu")])
def test_any_callable_may_pass_through_and_none_is_kept(make):
    @dataclasses.dataclass
    class Unhashable:
        def __call__(self, x):
            return x + 1

    def closure_over(tensor):
        return lambda x: x + tensor

    tensor = torch.ones(2)
    watch = weakref.ref(tensor)
    with ms.device("cpu"), make() as mode:
        for function in (Unhashable(), closure_over(tensor)):
            assert handle_torch_function(function, (X,), X).tolist() == [2, 2]
        del function, tensor
        getattr(mode, "seen", []).clear()
        assert watch() is None


def test_entries_that_other_code_saved_can_be_entered_after_their_scopes_end():
    with ms.device("meta"), Scale(3):
        device, group = raw_stack()
    with device, group:
        assert (lands_on(), torch.ones(1, device="cpu").item()) == ("meta", 3)
    assert raw_stack() == []


@pytest.mark.parametrize("collected", [0, 1])
def test_torchs_scope_stays_overridden_while_any_later_one_of_ours_is_open(collected):
    with torch.device("meta"):
        generators = [paused_in(ms.device("cpu")) for _ in range(2)]
        inside_a_call(generators.pop(collected).close)
        assert lands_on() == "cpu"
        inside_a_call(generators.pop().close)
        assert lands_on() == "meta"


@pytest.mark.parametrize("default", [None, "cpu"])
def test_what_the_body_of_a_descended_function_sets_lasts(default):
    def distance(a, b):
        if not handles:
            handles.append(ms.enable(Scale(3)))
            ms.set_default_device("meta")
        return a - b

    handles = []
    ms.set_default_device(default)
    with Idle() as idle, Spy(descend=True) as spy:
        torch.nn.functional.triplet_margin_with_distance_loss(X, X, X, distance_function=distance)
        assert (lands_on(), torch.ones(1, device="cpu").item()) == ("meta", 3)
        assert modes_on()[1:] == [idle, spy]
    handles[0].remove()
    assert ms.set_default_device(None) == torch.device("meta")
    assert raw_stack() == []


@pytest.mark.parametrize(("waits", "steps", "factor"), [(False, 400, 2), (True, 5, 32)])
def test_a_chain_of_tasks_piles_up_only_the_modes_that_are_open(installed, waits, steps, factor):
    async def step(remaining, done):
        if not remaining:
            return done.set_result(torch.ones(1).item())
        with Scale(2):
            tasks.append(asyncio.create_task(step(remaining - 1, done)))
            if waits:
                await tasks[-1]

    async def main():
        done = asyncio.get_running_loop().create_future()
        with Scale(3):
            tasks.append(asyncio.create_task(step(steps, done)))
        return await done

    tasks = []
    assert asyncio.run(main()) == 3 * factor
