"""What ordinary training scripts do around a model, and being told of every gather."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from benchmarks.traffic import Traffic
from helpers.one_process import compare, randomized, whole
from helpers.ranks import randn
from modestack.distributed import GatherWarning, on_mesh, shard

pytestmark = pytest.mark.ranks(3)
X = randn(2, 4, 6, 11)


class UNet(nn.Module):
    """With a skip connection, a depthwise block and squeeze-and-excitation."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False),
            nn.BatchNorm2d(4, momentum=None),
            nn.Hardswish(inplace=True),
        )
        self.excite = nn.Sequential(nn.Flatten(), nn.Linear(4, 4), nn.Sigmoid())
        self.up = nn.ConvTranspose2d(4, 2, 2, stride=2)

    def forward(self, x):
        y = self.down(x)
        y = y * self.excite(F.adaptive_avg_pool2d(y, 1)).view(-1, 4, 1, 1).expand_as(y)
        return torch.cat([x, F.pad(self.up(y), (0, 1))], 1).softmax(1)


@pytest.mark.parametrize("dim", [0, -1])
def test_a_u_net_stays_sharded(ms_mesh, dim):
    result, traffic = compare(ms_mesh, randomized(UNet()), randn(5, 4, 6, 11), dim)
    assert result.placements[0].is_shard()
    assert set(traffic.messages) <= {"send", "recv", "allreduce"}


def test_assigning_to_data_changes_the_values(ms_mesh):
    with on_mesh(ms_mesh, strict=True):
        x = shard(X, -1).requires_grad_()
        x.data = x.data.clamp(-1, 1)
        x.square().sum().backward()
        assert_close(whole(x.grad), 2 * X.clamp(-1, 1))
        x.grad = X.clone()
        x.sum().backward()
        assert_close(whole(x.grad), X + 1)
        x.data = randn(5).float()
        assert_close(whole(x), randn(5).float())


def test_a_plain_tensor_stays_plain_when_assigned_to(ms_mesh):
    weight = nn.Parameter(randn(4))
    with on_mesh(ms_mesh, strict=True):
        weight.data = shard(X, -1).mean((0, 2, 3))
        weight.grad = shard(X, -1).sum((0, 2, 3))
    assert not isinstance(weight.grad, DTensor)
    assert_close((weight, weight.grad), (X.mean((0, 2, 3)), X.sum((0, 2, 3))))


@pytest.mark.parametrize("last", [F.relu, F.gelu, torch.tanh, lambda x: x * x, F.hardswish])
def test_backward_takes_a_plain_gradient(ms_mesh, last):
    weight, seed = randn(4, 4, 1, 1).requires_grad_(), randn(*X.shape, seed=1)
    with on_mesh(ms_mesh, strict=True):
        out = last(F.conv2d(shard(X, -1), weight))
    out.backward(seed)
    assert_close(weight.grad, torch.autograd.grad(last(F.conv2d(X, weight)), weight, seed)[0])


class Centre(torch.autograd.Function):
    """DTensor alone averages the ranks' means, which is wrong on uneven shards."""

    @staticmethod
    def forward(ctx, x):
        return x - x.mean(-1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(-1, keepdim=True) + torch.ones(11)


@pytest.mark.parametrize("count", [1, 2])
def test_autograd_functions_in_a_row_that_end_the_block_are_routed(ms_mesh, count):
    def centre(x):
        for _ in range(count):
            x = Centre.apply(x)
        return x

    with on_mesh(ms_mesh, strict=True):
        x, seed = shard(X, -1).requires_grad_(), shard(X.sin(), -1)
        out = centre(x)
    out.backward(seed)
    plain = X.clone().requires_grad_()
    centre(plain).backward(X.sin())
    assert_close(whole(x.grad), plain.grad)


def test_a_head_that_pools_by_the_images_size_is_no_gather(ms_mesh):
    compare(ms_mesh, lambda x: F.avg_pool2d(x, x.shape[2:]).view(2, -1), X, -1)


def test_results_convert_to_numpy_and_to_plain_tensors(ms_mesh):
    with on_mesh(ms_mesh):
        x = shard(X, -1)
        assert_close(x.numpy(), X.numpy())
        assert_close(np.asarray(x.mean(-1), dtype=np.float32), X.mean(-1).float().numpy())
        assert_close(torch.tensor([x.mean(), x.sum()]), torch.stack([X.mean(), X.sum()]))
        with pytest.raises(RuntimeError, match="requires grad"):
            x.requires_grad_().numpy()


REDUCE = {
    "softmax": lambda x: x.softmax(-1),
    "masked softmax": lambda x: x.masked_fill(torch.arange(11) < 5, -torch.inf).softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "var": lambda x: (x + 1e6).var(),
    "std": lambda x: x.std((2, 3), keepdim=True),
    "var_mean": lambda x: torch.var_mean(x, -1, correction=0),
    "var_mean of all": lambda x: torch.var_mean(x),
    "std_mean of another dim": lambda x: torch.std_mean(x, 1),
}


@pytest.mark.parametrize("name", REDUCE)
def test_statistics_along_the_sharded_dim_only_reduce(ms_mesh, name):
    _, traffic = compare(ms_mesh, REDUCE[name], X, -1)
    assert set(traffic.messages) <= {"allreduce"}


GATHER = {
    "cumsum": lambda x: x.cumsum(-1),
    "sort": lambda x: x.sort(-1).values,
    "cat": lambda x: torch.cat([x, x], -1),
    "slice": lambda x: x[..., 1:],
}


@pytest.mark.parametrize("name", GATHER)
def test_dtensors_own_rules_along_the_sharded_dim_are_right_under_strict(ms_mesh, name):
    with on_mesh(ms_mesh, strict=True):
        assert_close(whole(GATHER[name](shard(X, -1))), GATHER[name](X))


def test_writing_shards_into_a_plain_tensor_warns_or_raises(ms_mesh):
    def func(x):
        return torch.zeros_like(X).add_(x)

    name = "add_"
    with on_mesh(ms_mesh), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = shard(X, -1)
        for _ in range(2):
            assert_close(whole(func(x)), func(X))
    assert [name in str(w.message) for w in caught if w.category is GatherWarning] == [True, True]
    assert {w.filename for w in caught if w.category is GatherWarning} == {__file__}
    with on_mesh(ms_mesh, strict=True), Traffic() as traffic:
        with pytest.raises(NotImplementedError, match=name):
            func(x)
        assert not traffic.messages
        assert_close(whole(func(shard(X, None))), func(X))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "use",
    [
        lambda x: F.pad(x, (1, 1), value=x.sum()),
        lambda x: F.conv1d(total := x.sum(2, keepdim=True), total),
        lambda x: torch.as_tensor([x.sum(), x.mean()]),
        lambda x: torch.asarray((x.sum(), x.mean())),
        lambda x: x.new_tensor([x.sum(), x.mean()]),
        lambda x: torch.as_tensor(x, dtype=torch.float32),
    ],
    ids=["pad value", "own weight", "as_tensor", "asarray", "new_tensor", "as_tensor of one"],
)
def test_a_result_may_be_any_argument_of_the_next_call(ms_mesh, use):
    x = randn(2, 2, 5)
    with on_mesh(ms_mesh):
        result = use(shard(x, 2))
    assert_close(whole(result), use(x))


@pytest.mark.ranks(2)
def test_a_width_that_is_a_dtensor_counts_by_its_value(ms_mesh):
    x = randn(2, 2, 5)
    for width in (1, 2):
        with on_mesh(ms_mesh):
            count = shard(torch.tensor([width, 0]), 0).sum()
            result = F.pad(shard(x, 2), (count, count))
        assert_close(whole(result), F.pad(x, (width, width)))
