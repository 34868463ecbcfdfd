"""Small modes, and two probes, that the core's tests share."""

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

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
