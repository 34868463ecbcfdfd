"""Names of functions, and the user's line, as messages give them."""

import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import modestack as ms
from helpers.sample_modes import PlainScale, Spy
from modestack import _callsite
from modestack._torch.names import name_of


@pytest.mark.parametrize(
    "name",
    [
        "torch.add",
        "Tensor.add",
        "F.relu",
        "F.linear",
        "F.max_pool2d",
        "torch.split",
        "torch.linalg.qr",
        "torch.device",
        "torch.nn.init.uniform_",
        "torch.ops.aten.add",
        "torch.ops.aten.add.Tensor",
        "Tensor.shape",
        "torch.ops.higher_order.cond",
    ],
)
def test_a_function_is_named_as_a_program_names_it(name):
    assert name_of(eval(name, {"torch": torch, "F": F, "Tensor": Tensor})) == name


@pytest.mark.parametrize("make", [list, lambda: [Spy(), PlainScale(), Spy()]])
def test_a_warning_from_below_the_modes_names_the_users_line_once(make):
    # The mode's frames must be a library's, as they are for the warnings that we give.
    namespace = {"__name__": "modestack.sample", "warn": _callsite.warn}
    exec("def run(self, f, types, args, kwargs=None): warn('slow', UserWarning)", namespace)
    warner = type("Warner", (TorchDispatchMode,), {"__torch_dispatch__": namespace["run"]})
    x = torch.ones(1)
    with warnings.catch_warnings(record=True) as caught, ms.use(*make()), warner():
        warnings.simplefilter("default")
        for _ in range(2):
            _, line = F.relu(x), inspect.currentframe().f_lineno
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, line)]


def test_the_entry_into_a_module_is_its_outermost_function():
    class Asks(ms.Mode):
        def fallback(self, call):
            return _callsite.entry_into("torch.nn.functional")

    x = torch.ones(1)
    with Asks():
        found, line = F.relu(x), inspect.currentframe().f_lineno
    assert found == ("relu", f"{__file__}:{line}")
