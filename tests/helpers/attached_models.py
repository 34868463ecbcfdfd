"""A small model and two modes for `attach`, with a hand-written version of what they do."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import modestack as ms


class Times(ms.Mode):
    """Multiplies the input of `torch.sin`."""

    def __init__(self, k=3.0):
        self.k = k

    @ms.handles(torch.sin)
    def times(self, call):
        return call.proceed(input=call["input"] * self.k)

    def for_recompute(self):
        return copy.copy(self)


class PlainTimes(TorchFunctionMode):
    """`Times`, as someone else would write it."""

    def __init__(self, k=3.0):
        self.k = k

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(args[0] * self.k) if func is torch.sin else func(*args, **(kwargs or {}))


class Names(ms.Mode):
    """Notes the name of the module of each `F.linear`."""

    def __init__(self):
        self.seen = []

    @ms.handles(F.linear)
    def note(self, call):
        self.seen.append(call.module_name)
        return call.proceed()


class Block(nn.Module):
    k = 1.0

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return torch.sin(self.fc(x) * self.k)


class Net(nn.Module):
    """`run`, if it is set, is a checkpoint that goes around each block and the last `sin`."""

    k, run = 1.0, None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Block() for _ in range(3)])

    def forward(self, x):
        for block in (*self.blocks, lambda x: torch.sin(x * self.k)):
            x = block(x) if self.run is None else self.run(block, x)
        return x


def by_hand(*names, k=3.0):
    """A `Net` that does by itself what `Times(k)` would do in the modules of these names."""
    model = Net()
    for name in names:
        model.get_submodule(name).k = k
    return model


EVERYWHERE = ("", "blocks.0", "blocks.1", "blocks.2")


def inputs(device="cpu"):
    return torch.linspace(-1, 1, 8).view(2, 4).to(device).requires_grad_()


def gradients(model, output):
    output.square().sum().backward()
    return [output, *[parameter.grad for parameter in model.parameters()]]


def results(model, device="cpu"):
    """The output and the gradients."""
    model.zero_grad()
    return gradients(model, model.to(device)(inputs(device)))
