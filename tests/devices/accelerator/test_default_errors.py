"""An error that the default device may have caused says so."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modestack as ms


def host(*shape):
    return torch.ones(shape, device="cpu")


def mismatch_in_a_hook():
    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda grad: grad + host(2))
    x.sum().backward()


MISMATCHES = {
    "add": lambda: torch.ones(2) + host(2),
    "in place": lambda: host(2).add_(torch.ones(2)),
    "cat": lambda: torch.cat([host(2), torch.ones(2)]),
    "index": lambda: host(2)[torch.arange(2)],
    "linear": lambda: nn.Linear(2, 2)(host(2, 2)),
    "conv": lambda: nn.Conv1d(2, 2, 1)(host(1, 2, 2)),
    "embedding": lambda: nn.Embedding(2, 2)(host(2).long()),
    "lstm": lambda: nn.LSTM(2, 2)(host(1, 1, 2)),
    "attention": lambda: F.scaled_dot_product_attention(host(1, 2, 2), *torch.ones(2, 1, 2, 2)),
    "operator": lambda: torch.ops.aten.mul(host(2), torch.ones(2)),
    "hook": mismatch_in_a_hook,
}


class Proceed(ms.Mode):
    def fallback(self, call):
        return call.proceed()


@pytest.mark.parametrize("layer", [contextlib.nullcontext, ms.Mode, Proceed])
@pytest.mark.parametrize("call", MISMATCHES.values(), ids=MISMATCHES)
def test_a_device_mismatch_gets_one_note(call, layer, default):
    line = sys._getframe().f_lineno + 1
    ms.set_default_device(default)
    with layer(), pytest.raises(RuntimeError) as error:
        call()
    (note,) = error.value.__notes__
    assert f"'{default}', set at {__file__}:{line}" in note
    assert "device='cpu'" in note


def test_other_errors_get_none(default):
    with pytest.raises(RuntimeError, match="must match the size") as wrong_size:
        torch.ones(2) + torch.ones(3)
    x = torch.ones(2)
    with ms.device("cpu"), pytest.raises(RuntimeError, match="same device") as not_the_defaults:
        x + host(2)
    assert not hasattr(wrong_size.value, "__notes__")
    assert not hasattr(not_the_defaults.value, "__notes__")
