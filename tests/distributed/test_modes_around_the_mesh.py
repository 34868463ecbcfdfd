"""A mode gives the results of one process, whichever side of `on_mesh` it is on."""

from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import modestack as ms
from helpers.one_process import whole
from helpers.ranks import randn
from modestack.distributed import auto_wait, on_mesh, shard
from modestack.modes import CheckFinite, Replace

pytestmark = pytest.mark.ranks(2)
X, WEIGHT = randn(2, 2, 7), randn(2, 2, 3, seed=1)


class Doubles(ms.Mode):
    @ms.handles(torch.mean, torch.sum, torch.mul, F.conv1d)
    def double(self, call):
        return call.proceed() * 2


class PlainDoubles(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func.__name__ in ("mean", "sum", "conv1d") else result


class NormalisesGradients(ms.Mode):
    @ms.handles(torch.autograd.grad)
    def normalise(self, call):
        return tuple(X * grad / grad.norm().item() for grad in call.proceed())


MODES = {
    "ours": Doubles,
    "plain": PlainDoubles,
    "replaces a handled function": lambda: Replace({F.layer_norm: lambda x, *_, **__: x + 1}),
    "calls a handled function": lambda: Replace(
        {torch.tanh: lambda x: F.conv1d(x, WEIGHT, None, 1, 1)}
    ),
    "descends": lambda: Replace({torch.linalg.vector_norm: lambda x, *_, **__: x.abs().amax()}),
    "normalises gradients": NormalisesGradients,
    "doubles copies": lambda: Replace({torch.Tensor.to: lambda x, *_, **__: x * 2}),
    "reads values": CheckFinite,
    "auto_wait": auto_wait,
}


def work(x):
    return [
        x.mean(),
        F.layer_norm(x, (7,)),
        F.group_norm(x, 1),
        F.mse_loss(x, x.tanh()),
        F.interpolate(x, 10, mode="linear"),
        F.conv1d(x, WEIGHT, padding=1),
        x.norm(),
        F.normalize(x, dim=2),
        *torch.autograd.grad(x.square().sum(), x),
    ]


def arrangements(mesh, mode):
    return {
        "inside": [on_mesh(mesh), mode],
        "outside": [mode, on_mesh(mesh)],
        "between": [on_mesh(mesh), mode, on_mesh(mesh)],
        "outside two": [mode, torch.device("cpu"), on_mesh(mesh), on_mesh(mesh)],
    }


@pytest.mark.parametrize("where", ["inside", "outside", "between", "outside two"])
@pytest.mark.parametrize("name", MODES)
def test_results_and_gradients_are_those_of_one_process(ms_mesh, name, where):
    def run(scopes, place):
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope)
            x = place(X.clone()).requires_grad_()
            before = ms.stack()
            results = work(x)
            assert ms.stack() == before
            loss = sum(result.square().sum() for result in results)
        loss.backward()
        return [whole(tensor) for tensor in (*results, x.grad)]

    expected = run([MODES[name]()], lambda x: x)
    assert_close(run(arrangements(ms_mesh, MODES[name]())[where], lambda x: shard(x, 2)), expected)


def test_a_mode_enabled_in_the_block_applies_in_a_checkpoint_too(ms_mesh, request):
    def gradient(x):
        ms.checkpoint(lambda x: x.mean(2).sin(), x.requires_grad_()).sum().backward()
        return whole(x.grad)

    with Doubles():
        expected = gradient(X.clone())
    with on_mesh(ms_mesh):
        request.addfinalizer(ms.enable(Doubles()).remove)
        assert_close(gradient(shard(X, 2)), expected)


def test_the_innermost_block_decides_with_a_mode_below(ms_mesh):
    with Doubles(), on_mesh(ms_mesh), on_mesh(ms_mesh, strict=True):
        with pytest.raises(NotImplementedError, match="strict"):
            shard(X, 2).unique()


@pytest.mark.filterwarnings("ignore:on_mesh has no sharding rule")
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_descending_mode_reaches_into_attention(ms_mesh, where):
    torch.manual_seed(0)
    attention, x = torch.nn.MultiheadAttention(4, 2).double(), randn(3, 2, 4)
    mode = Replace({F.linear: lambda *args, **kwargs: F.linear(*args, **kwargs) * 2})
    with mode:
        expected = attention(x, x, x)
    with ms.use(*arrangements(ms_mesh, mode)[where]):
        x = shard(x, 1)
        results = attention(x, x, x)
    assert_close([whole(result) for result in results], expected)
