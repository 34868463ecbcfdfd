"""Whole programs, run against a small model of the rules."""

from contextlib import ExitStack, suppress

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch.overrides import BaseTorchFunctionMode
from torch.utils._device import DeviceContext

import modestack as ms
from helpers.sample_modes import (
    Around,
    Idle,
    OwnEnter,
    inside_a_call,
    inside_a_hook,
    interrupted,
    lands_on,
    modes_on,
    raw_stack,
)


class Model:
    """The rules, with no stack: a default, and lists in the order of opening."""

    def __init__(self):
        self.default = None
        self.enabled = []
        self.open = []  # (scope, a device name or a mode or None for a suspension, is ours)

    def visible(self):
        last = max((i for i, (_, what, _) in enumerate(self.open) if what is None), default=-1)
        return [what for _, what, _ in self.open[last + 1 :]], last >= 0

    def agrees(self):
        shown, suspended = self.visible()
        devices = [what for what in shown if isinstance(what, str)]
        default = None if suspended else self.default
        device = ([default or "cpu", *devices])[-1]
        assert lands_on() == ms.get_default_device().type == device
        assert torch.get_default_device().type == device
        modes = [what for what in shown if not isinstance(what, str)]
        assert modes_on() == ([] if suspended else [mode for mode, _ in self.enabled]) + modes
        ours = [
            w for _, w, mine in self.open[len(self.open) - len(shown) :] if mine and w in devices
        ]
        if ours or default:
            pinned = raw_stack()[0]
            assert isinstance(pinned, DeviceContext)
            assert pinned.device.type == [default, *ours][-1]
        elif not shown and not self.enabled:
            assert raw_stack() == []
        ms.check()

    def set(self, setter, device):
        if device == "bad":
            with pytest.raises(RuntimeError):
                setter(device)
        else:
            setter(device)
            self.default = device

    def enter(self, scope, what, ours=True):
        scope.__enter__()
        self.open.append((scope, what, ours))

    def leave(self, index, error=None):
        if not self.open[index][2]:
            ms.stack()  # Torch's exit pops the top, which may be a collected generator's entry.
        self.open.pop(index)[0].__exit__(error and type(error), error, None)
        assert not hasattr(error, "__notes__")

    def unwind(self):
        while self.open:
            self.leave(-1)
        for _, handle in self.enabled:
            handle.remove()
        ms.set_default_device(None)
        assert raw_stack() == []


def programs(length, open_scopes=0):
    yield ()
    if length:
        steps = [(("set", device), 0) for device in ("cpu", "meta", None, "bad")]
        steps += [(("device", device), 1) for device in ("cpu", "meta")]
        steps += [(("mode", kind), 1) for kind in (Idle, BaseTorchFunctionMode)]
        steps += [(("leave", index), -1) for index in range(open_scopes)]
        for step, change in steps:
            yield from ((step, *rest) for rest in programs(length - 1, open_scopes + change))


@pytest.mark.parametrize("length", [4, pytest.param(5, marks=pytest.mark.slow)])
def test_every_short_program_keeps_the_rules(length):
    count = 0
    # Each prefix is a program too, so looking only at the end also covers stacks never looked at.
    for count, program in enumerate(programs(length), 1):  # noqa: B007
        model = Model()
        for action, value in program:
            if action == "set":
                model.set(ms.set_default_device, value)
            elif action == "device":
                model.enter(ms.device(value), value)
            elif action == "mode":
                mode = value()
                model.enter(mode if value is Idle else ms.use(mode), mode)
            else:
                model.leave(value)
        model.agrees()
        model.unwind()
    assert count > 8**length


DEVICES = st.sampled_from(["cpu", "meta"])
KINDS = st.sampled_from([Idle, BaseTorchFunctionMode, OwnEnter])
INNER_SCOPES = st.lists(
    st.sampled_from(
        [
            lambda: ms.device("cpu"),
            lambda: torch.device("meta"),
            lambda: ms.use(OwnEnter(), below=ms.Mode),
            lambda: ms.suspend(Idle),
            lambda: ms.snapshot().restore(),
            ms.suspend_all,
            BaseTorchFunctionMode,
            Idle,
        ]
    ),
    max_size=3,
)
X = torch.ones(1)


class Paused:
    """A generator that is paused inside a scope. Leaving the scope is closing the generator."""

    def __init__(self, scope):
        def steps():
            with scope:
                yield

        self.steps = steps()

    def __enter__(self):
        next(self.steps)

    def __exit__(self, *exception):
        self.steps.close()


def open_and_leave(makers):
    with ExitStack() as scopes:
        for make in makers:
            scopes.enter_context(make())
        X.sin()


class Machine(RuleBasedStateMachine):
    """Longer programs, with our scopes and torch's. Torch's own scopes are left only in order."""

    device = "cpu"  # where backward runs

    def __init__(self):
        super().__init__()
        self.model = Model()

    def unsuspended(self):
        return not self.model.visible()[1]

    @precondition(unsuspended)
    @rule(device=DEVICES | st.sampled_from([None, "bad"]), torchs=st.booleans())
    def set_default(self, device, torchs):
        self.model.set(torch.set_default_device if torchs else ms.set_default_device, device)

    @rule(device=DEVICES, ours=st.booleans())
    def open_device(self, device, ours):
        self.model.enter(ms.device(device) if ours else torch.device(device), device, ours)

    @rule(kind=KINDS, through_use=st.booleans())
    def open_mode(self, kind, through_use):
        mode = kind()
        self.model.enter(ms.use(mode) if through_use else mode, mode, through_use or kind is Idle)

    @rule()
    def suspend(self):
        self.model.enter(ms.suspend_all(), None)

    @precondition(unsuspended)
    @rule(kind=KINDS)
    def enable(self, kind):
        mode = kind()
        self.model.enabled.append((mode, ms.enable(mode)))

    @precondition(lambda self: self.model.enabled)
    @rule(data=st.data())
    def disable(self, data):
        enabled = self.model.enabled
        enabled.pop(data.draw(st.integers(0, len(enabled) - 1)))[1].remove()

    @precondition(lambda self: self.model.open)
    @rule(data=st.data(), failing=st.booleans())
    def leave(self, data, failing):
        scopes = self.model.open
        allowed = [i for i, (*_, ours) in enumerate(scopes) if ours or i == len(scopes) - 1]
        self.model.leave(data.draw(st.sampled_from(allowed)), ValueError() if failing else None)

    @rule(kind=KINDS, device=DEVICES)
    def fail_inside_a_block(self, kind, device):
        with suppress(ZeroDivisionError), ms.use(kind()), torch.device(device), ms.device(device):
            raise ZeroDivisionError

    @rule()
    def carry_elsewhere(self):
        ms.snapshot().wrap(lambda: (ms.set_default_device("meta"), Idle().__enter__()))()

    @rule(makers=INNER_SCOPES)
    def open_mode_whose_handler_opens_scopes(self, makers):
        mode = Around(lambda: (make() for make in makers))
        self.model.enter(mode, mode)

    @rule()
    def call(self):
        assert torch.equal(X.sin(), torch.sin(X))

    @rule(makers=INNER_SCOPES)
    def open_scopes_in_a_call(self, makers):
        inside_a_call(lambda: open_and_leave(makers))

    @rule(makers=INNER_SCOPES, untidy=st.booleans())
    def run_a_hook(self, makers, untidy):
        def hook():
            before = lands_on()
            open_and_leave(makers)
            assert (lands_on(), modes_on()) == (before, [])
            if untidy:
                ms.enable(Idle())
                ms.set_default_device("meta")

        inside_a_hook(hook, self.device)

    @rule(reentrant=st.booleans())
    def checkpoint(self, reentrant):
        def function(x):
            stacks.append((lands_on(), modes_on()))
            return x.cos()

        stacks, x = [], torch.ones((), device=self.device, requires_grad=True)
        ms.checkpoint(function, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
        assert stacks == stacks[:1] * 2

    @rule(device=DEVICES | st.none())
    def pause_a_generator(self, device):
        scope = ms.device(device) if device else Idle()
        self.model.enter(Paused(scope), device or scope)

    def paused(self):
        return [i for i, (scope, *_) in enumerate(self.model.open) if isinstance(scope, Paused)]

    @precondition(paused)
    @rule(data=st.data(), in_hook=st.booleans())
    def collect_a_generator_in_a_call(self, data, in_hook):
        close = self.model.open.pop(data.draw(st.sampled_from(self.paused())))[0].steps.close
        inside_a_hook(close, self.device) if in_hook else inside_a_call(close)

    @rule(point=st.integers(0, 30))
    def interrupt_a_call(self, point):
        interrupted(X.cos, point)

    @rule(point=st.integers(0, 40))
    def interrupt_an_entry(self, point):
        mode = Idle()
        interrupted(mode.__enter__, point)
        if any(on is mode for on in modes_on()):
            self.model.open.append((mode, mode, True))

    @rule()
    def look(self):
        self.model.agrees()

    @invariant()
    def factories_agree(self):  # without reading the stack, which would freshen what we know of it
        shown, suspended = self.model.visible()
        devices = [
            None if suspended else self.model.default,
            *(w for w in shown if isinstance(w, str)),
        ]
        assert lands_on() == (devices[-1] or "cpu")

    def teardown(self):
        try:
            self.model.agrees()
        finally:
            self.model.unwind()


def test_long_programs_keep_the_rules(installed, ms_device):
    Machine.device = ms_device
    Machine.TestCase.settings = settings(
        max_examples=200, stateful_step_count=40, derandomize=True, deadline=None, database=None
    )
    Machine.TestCase().runTest()
