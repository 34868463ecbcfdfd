"""What a `Call` says of its function: `name`, `get` and `in`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modestack as ms


class Ask(ms.Mode):
    def __init__(self, question):
        self.question, self.answers = question, []

    def fallback(self, call):
        self.answers.append(self.question(call))
        return call.proceed()


@torch.library.custom_op("modestack_names::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def ask(question, source):
    names = {"torch": torch, "F": F, "nn": nn, "aten": torch.ops.aten, "twice": twice}
    names |= {"x": torch.ones(2, 2), "y": torch.ones(2, 2), "n": torch.tensor([0, 1])}
    with Ask(question) as mode:
        exec(source, names)
    return mode.answers


NAMES = {
    "add": "x + y; 1 + x; x += y; torch.add(x, y); x.add_(y); aten.add_.Tensor(x, y)",
    "div": "x / y; x /= y; torch.divide(x, y); x.true_divide(y); x.true_divide_(y)",
    "pow": "x**2; x **= 2; torch.pow(x, y)",
    "rsub": "1 - x; torch.rsub(x, y)",
    "matmul": "x @ y; torch.linalg.matmul(x, y)",
    "bitwise_and": "n & n; n &= n; torch.bitwise_and(n, n)",
    "gt": "x > y; torch.greater(x, y); x.greater_(y)",
    "softmax": "F.softmax(x, 0); x.softmax(0); torch.special.softmax(x, 0); nn.Softmax(0)(x)",
    "relu": "F.relu(x); F.relu_(x); nn.ReLU(inplace=True)(x); x.relu_()",
    "clamp": "x.clamp(0); torch.clip(x, 0); x.clip_(0)",
    "transpose": "x.transpose(0, 1); x.swapaxes(0, 1); x.swapdims_(0, 1)",
    "cat": "torch.cat([x]); torch.concat([x])",
    "sigmoid": "x.sigmoid(); torch.special.expit(x)",
    "det": "x.det(); torch.linalg.det(x)",
    "cross_entropy": "F.cross_entropy(x, n); aten.cross_entropy_loss(x, n)",
    "threshold": "F.threshold(x, 0, 0); F.threshold_(x, 0, 0)",
    "max_pool1d": "F.max_pool1d(x, 1); torch.max_pool1d(x, 1)",
    "uniform": "x.uniform_(); nn.init.uniform_(x)",
    "getitem": "x[0]",
    "setitem": "x[0] = 1",
    "shape": "x.shape",
    "requires_grad": "x.requires_grad; x.requires_grad = True; x.requires_grad_()",
    "twice": "twice(x); torch.ops.modestack_names.twice(x)",
}


@pytest.mark.parametrize("name", NAMES)
def test_variants_and_in_place_forms_share_a_name(name):
    assert ask(lambda call: call.name, NAMES[name]) == [name] * len(NAMES[name].split(";"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x.softmax(1)", (True, 1)),
        ("torch.sum(x, axis=0)", (True, 0)),
        ("torch.cat([x])", (True, 0)),
        ("x.sum()", (True, None)),
        ("x + y", (False, "none")),
        ("x.shape", (False, "none")),
        ("x[0]", (False, "none")),
        ("twice(x)", (False, "none")),
    ],
)
def test_get_and_in_agree_with_indexing(source, expected):
    assert ask(lambda call: ("dim" in call, call.get("dim", "none")), source) == [expected]


def test_a_function_that_cannot_be_hashed_has_a_name_too():
    class Halve:
        __hash__ = None

        def __call__(self, x):
            return x / 2

    x = torch.ones(1)
    with Ask(lambda call: (call.name, "x" in call, call.get("dim"))) as mode:
        torch.overrides.handle_torch_function(Halve(), (x,), x)
    assert mode.answers == [("Halve", True, None)]


def test_they_compile_without_a_graph_break():
    class OtherDim(ms.Mode):
        def fallback(self, call):
            if call.name == "softmax" and "dim" in call and call.get("alpha", 1) == 1:
                return call.proceed(dim=1 - call.get("dim"))
            return call.proceed()

    x = torch.randn(2, 3)
    compiled = torch.compile(lambda x: (x + 1).softmax(0), fullgraph=True, backend="eager")
    with OtherDim():
        result = compiled(x)
    torch.testing.assert_close(result, x.softmax(1))
