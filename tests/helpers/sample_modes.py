"""Small modes, and probes, that the core's tests share."""

import gc
import sys
from contextlib import ExitStack

import torch
from torch.overrides import (
    BaseTorchFunctionMode,
    TorchFunctionMode,
    _get_current_function_mode_stack,
)

import modestack as ms

raw_stack = _get_current_function_mode_stack


def lands_on():
    return torch.empty(1).device.type


def modes_on():
    return [x.mode for x in ms.stack() if not isinstance(x.mode, torch.utils._device.DeviceContext)]


class Scale(ms.Mode):
    """Multiplies the result of `torch.ones`."""

    def __init__(self, factor=3):
        self.factor = factor

    @ms.handles(torch.ones)
    def scale(self, call):
        return call.proceed() * self.factor


class Shift(ms.Mode):
    """Adds to the result of `torch.ones`, so that its order with `Scale` shows."""

    def __init__(self, amount=1):
        self.amount = amount

    @ms.handles(torch.ones)
    def shift(self, call):
        return call.proceed() + self.amount


class PlainScale(TorchFunctionMode):
    """`Scale`, as someone else would write it."""

    def __init__(self, factor=3):
        self.factor = factor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * self.factor if func is torch.ones else result


class Spy(ms.Mode):
    def __init__(self, descend=False):
        self.descend = descend
        self.seen = []

    def fallback(self, call):
        self.seen.append(call.func)
        return call.proceed()


class PlainSpy(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Idle(ms.Mode):
    pass


class Descending(ms.Mode):
    descend = True


class OwnEnter(BaseTorchFunctionMode):
    """Someone else's mode whose `__enter__` and `__exit__` have to be run."""

    def __enter__(self):
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)


class Around(ms.Mode):
    """Handles `sin` inside the scopes that `make_scopes` gives."""

    def __init__(self, make_scopes=tuple):
        self.make_scopes = make_scopes

    @ms.handles(torch.sin)
    def sin(self, call):
        with ExitStack() as scopes:
            for scope in self.make_scopes():
                scopes.enter_context(scope)
            return call.proceed()


def inside_a_call(function):
    """Runs `function` in a tensor subclass's handler, where torch holds every entry."""

    class Calling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            function()
            return 0

    with torch._C.DisableTorchFunction():
        x = torch.ones(1).as_subclass(Calling)
    x.cos()


def inside_a_hook(function, device):
    """Runs `function` in a backward hook, which for an accelerator is on another thread."""
    with torch._C.DisableTorchFunction():
        y = torch.ones((), device=device, requires_grad=True) * 2
        y.register_hook(lambda grad: (function(), grad)[1])
    y.backward()


def interrupted(function, point):
    """Calls `function`, and says whether it got as far as a KeyboardInterrupt at `point`.

    The points are where CPython runs a signal handler: on entering a function, and after a C call.
    """
    remaining = point

    def count(frame, event, _):
        nonlocal remaining
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__:
            remaining -= 1
            # Python ignores an exception in a generator that it is closing, or in a callback.
            if remaining < 0 and frame.f_code.co_name not in ("<genexpr>", "_remove", "__del__"):
                raise KeyboardInterrupt

    try:
        gc.disable()  # An exception in one of its callbacks would be ignored.
        sys.setprofile(count)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False
