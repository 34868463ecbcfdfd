"""Whole programs, run against a small model of the rules."""

from contextlib import suppress

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch.overrides import BaseTorchFunctionMode
from torch.utils._device import DeviceContext

import modestack as ms
from helpers.sample_modes import Idle, lands_on, modes_on, raw_stack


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
            pin = raw_stack()[0]
            assert isinstance(pin, DeviceContext)
            assert pin.device.type == [default, *ours][-1]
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
KINDS = st.sampled_from([Idle, BaseTorchFunctionMode])


class Machine(RuleBasedStateMachine):
    """Longer programs, with both spellings. Torch's own scopes are left only in order."""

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


def test_long_programs_keep_the_rules(installed):
    Machine.TestCase.settings = settings(
        max_examples=200, stateful_step_count=40, derandomize=True, deadline=None, database=None
    )
    Machine.TestCase().runTest()
