import math
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

import modestack as ms
from modestack.modes import CheckFinite, Record, SkipInit


def run(source, **options):
    x = torch.tensor([-1.0, 0.0, 1e30])
    names = {"x": x, "nan": torch.full((3,), math.nan)}
    names.update(torch=torch, nn=nn, F=nn.functional, np=np, math=math)
    with CheckFinite(**options):
        exec(source, names)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch.log(x)", "torch.log"),
        ("torch.sqrt(input=x)", "torch.sqrt"),
        ("x / x", "Tensor.div"),
        ("x.sqrt_()", "Tensor.sqrt_"),
        ("x /= x", "Tensor.div_"),
        ("x **= 0.5", "Tensor.pow_"),
        ("torch.sqrt(x, out=nan)", "torch.sqrt"),
        ("torch.sqrt(x, out=x)", "torch.sqrt"),
        ("torch.ops.aten.sqrt_.default(x)", "torch.ops.aten.sqrt_.default"),
        ("torch._foreach_sqrt_([x])", "torch._foreach_sqrt_"),
        ("torch.arange(2) / 0", "Tensor.div"),
        ("x[:0].mean()", "Tensor.mean"),
        ("F.normalize(x * 0, dim=0, eps=0)", "F.normalize"),
        ("x.cfloat() / 0", "Tensor.div"),
        ("torch.vmap(torch.sqrt)(x)", "torch.sqrt"),
        ("x.to_sparse().sqrt()", "Tensor.sqrt"),
        ("torch.autograd.grad(x.requires_grad_()[1].sqrt() * 0, x)", "torch.autograd.grad"),
    ],
)
def test_the_call_that_makes_nan_is_named(source, name):
    with pytest.raises(FloatingPointError, match=f"^{name} made NaN from finite inputs"):
        run(source)


@pytest.mark.parametrize("source", ["x * x", "1 / x", "x.half()", "nan.half().copy_(x)"])
def test_inf_raises_only_on_request(source):
    run(source)
    with pytest.raises(FloatingPointError, match="made inf"):
        run(source, inf=True)


@pytest.mark.parametrize(
    "source",
    [
        "nan + x; nan.add_(1); torch.cat([x, nan]); torch.add(x, other=nan); x.copy_(nan)",
        "x * math.nan; x * np.float32('nan'); x[0] = math.nan",
        "torch.full((2,), math.nan); torch.tensor([[math.nan]]); torch.tensor(np.array([np.nan]))",
        "x.masked_fill(x < 0, -math.inf).softmax(0); x + math.inf",
        "x.grad = nan; x.grad",
        "torch.tensor([-1], dtype=torch.int32).view(torch.float32)",
        "torch.ones(2, device='meta').log().log()",
        "x[:2].to(torch.float8_e4m3fn).clone(); x.to_sparse() * 2; x.long().tolist(); str(nan)",
        "nn.LazyLinear(2).double()(torch.ones(1, 3).double())",
        "import copy, pickle; copy.deepcopy(nan); pickle.loads(pickle.dumps(nan))",
    ],
)
def test_a_call_that_only_passes_nan_on_does_not_raise(source):
    run(source, inf=True)


def test_uninitialised_memory_does_not_raise():
    for held in (math.nan, -3e38):
        for _ in range(20):
            torch.full((64,), held)  # freed at once, for the next allocation to find
            with CheckFinite(inf=True):
                fresh = torch.empty(64)
                fresh.log(), fresh.half(), torch.empty_like(fresh), fresh.new_empty(64)
                torch.zeros(1).resize_(64)
    with CheckFinite(inf=True):
        built = nn.TransformerEncoderLayer(8, 2, 8)
        with SkipInit():
            nn.Linear(8, 8).half()
    assert all(p.isfinite().all() for p in built.parameters())


@pytest.mark.parametrize("above", [[], [BaseTorchFunctionMode(), Record()]])
def test_the_users_line_is_named_from_inside_torchs_modules(above):
    norm = nn.LayerNorm(2, eps=0)
    with pytest.raises(FloatingPointError) as caught, CheckFinite(), ms.use(*above):
        line = sys._getframe().f_lineno + 1
        nn.Sequential(norm)(torch.zeros(2))
    assert str(caught.value) == f"F.layer_norm made NaN from finite inputs, at {__file__}:{line}"
    assert ms.stack() == ()


def test_it_adds_nothing_that_a_plain_checkpoint_would_miss():
    x = torch.ones(2, requires_grad=True)
    with CheckFinite():
        y = torch.utils.checkpoint.checkpoint(lambda x: x.exp().sin(), x, use_reentrant=False)
    torch.testing.assert_close(
        torch.autograd.grad(y.sum(), x), torch.autograd.grad(x.exp().sin().sum(), x)
    )


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: torch.baddbmm(torch.empty(1, 1, 1), a[None], b[None], beta=0),
        lambda a, b: torch.addmm(mat1=a, mat2=b, input=torch.empty(1, 1), beta=0.0),
        lambda a, b: torch.empty(1, 1).addmm_(a, b, beta=0),
    ],
)
def test_uninitialised_memory_that_a_call_does_not_read_excuses_no_nan(product):
    a, b = torch.full((1, 2), torch.inf), torch.tensor([[1.0], [-1.0]])
    with CheckFinite():
        assert product(torch.ones(1, 2), b) == 0
        with pytest.raises(FloatingPointError, match=r"addb?mm.* made NaN"):
            product(a, b)
