"""A small model whose addresses are known."""

import contextlib
import operator

import torch
from torch import nn

ADDRESSES = [
    *(
        f"blocks.{index}{rest}"
        for index in range(2)
        for rest in (".fc:linear[0]", ":relu[0]", ":add[0]", ":softmax[0]", ":add[1]")
    ),
    ":pow[0]",
    ":sum[0]",
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.edits = {}  # A patch by hand: a function for each address within this block.

    def forward(self, x):
        hidden = self.fc(x)
        hidden.relu_()
        hidden = self.edited("relu[0]", hidden)
        weights = self.edited("softmax[0]", self.edited("add[0]", hidden + 1).softmax(-1))
        return self.edited("add[1]", torch.add(x, weights))

    def edited(self, address, result):
        return self.edits[address](result) if address in self.edits else result


class Net(nn.Module):
    """Each has the same weights. `run(block, x)` runs a block, and may be a checkpoint."""

    def __init__(self, run=operator.call):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            values = torch.randn(parameter.shape, generator=generator, device="cpu")
            parameter.detach().copy_(values / 2)
        self.run = run

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return x.pow(2).sum()


def inputs(device="cpu"):
    return torch.linspace(-2, 3, 12).view(3, 4).to(device)


@contextlib.contextmanager
def no_syncs(device):
    """Makes it an error for the host to wait for the device."""
    setter = getattr(torch.get_device_module(device), "set_sync_debug_mode", lambda mode: None)
    setter("error")
    try:
        yield
    finally:
        setter("default")
