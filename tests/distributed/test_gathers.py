"""Being told whenever a rank gets a whole activation, and `report`."""

import inspect
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.experimental import register_sharding
from torch.testing import assert_close

from benchmarks.traffic import Traffic
from helpers.one_process import compare, randomized, whole
from helpers.ranks import randn
from modestack.distributed import GatherWarning, on_mesh, report, shard

pytestmark = pytest.mark.ranks(2)
X = randn(3, 4, 7)


@contextmanager
def gathers(action="always"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter(action, GatherWarning)
        yield caught


def line():
    return inspect.currentframe().f_back.f_lineno


# torch has a rule for each of these operators, or a way to run it, which gathers.
GATHER = {
    "fft": lambda x: torch.fft.rfft(x).abs(),
    "inv": lambda x: torch.linalg.inv(x[:, :1].mT * x[:, :1] + 9 * torch.eye(7)),
    "sort": lambda x: x.sort()[0],
    "mm": lambda x: x[0] @ randn(7, 9),
    "index_add": lambda x: torch.zeros_like(X).index_add(2, torch.arange(7).flip(0), x),
    "scatter_add": lambda x: torch.zeros_like(X).scatter_add(2, X.argsort(), x),
}


def test_a_rule_that_gathers_warns_at_the_line_and_raises_under_strict_all(ms_mesh):
    for name, func in GATHER.items():
        with gathers() as caught, on_mesh(ms_mesh):
            assert_close(whole(func(shard(X, -1))), func(X))
        assert any(name in str(w.message) for w in caught), name
        assert {(w.filename, w.lineno) for w in caught} == {
            (__file__, func.__code__.co_firstlineno)
        }
        with on_mesh(ms_mesh, strict="all"), pytest.raises(NotImplementedError, match="'all'"):
            func(shard(X, -1))
    with gathers() as caught, on_mesh(ms_mesh, strict=True):
        assert_close(whole(GATHER["mm"](shard(X, -1))), GATHER["mm"](X))
    assert len(caught) == 1
    with on_mesh(ms_mesh, strict="all"), Traffic() as traffic, pytest.raises(NotImplementedError):
        GATHER["sort"](shard(X, -1))
    assert not traffic.messages
    with pytest.raises(ValueError, match="'every'"):
        on_mesh(ms_mesh, strict="every")


def test_small_results_parameters_and_what_the_user_asks_for_are_no_gather(ms_mesh):
    class Embedded(nn.Module):
        def __init__(self):
            super().__init__()
            self.position = nn.Parameter(torch.zeros(4, 9))

        def forward(self, x):
            return x * x.mean() + self.position[:, 1:8]

    for func in (
        randomized(Embedded()),
        lambda x: (x.sum(), x.amax(-1), x.norm(), x.var(-1), F.mse_loss(x, X)),
        lambda x: x[0] @ x[0, :1].mT,
        lambda x: X.new_zeros(3, 4, 2).index_add(2, torch.arange(7) % 2, x),
    ):
        compare(ms_mesh, func, X, -1, strict="all")
    with on_mesh(ms_mesh, strict="all"):
        x = shard(X, -1).requires_grad_()
        x.full_tensor().sum().backward()
        assert x.tolist() == X.tolist()
        assert_close(shard(x, None).to_local(), X)
        weight = nn.Parameter(shard(randn(4), 0))
        assert_close(whole(F.group_norm(x, 2, weight)), F.group_norm(X, 2, randn(4)))


def test_a_gather_in_backward_points_at_the_forwards_line(ms_mesh):
    @torch.library.custom_op("gather_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_autograd(lambda ctx, grad: grad * 2 + 0 * grad.sort()[0])
    double.register_fake(torch.empty_like)
    register_sharding(torch.ops.gather_tests.double.default)(
        lambda x: [(list(x.placements), list(x.placements))]
    )

    def forward(strict):
        with on_mesh(ms_mesh, strict=strict):
            x = shard(X, -1).requires_grad_()
            return (double(x) * x).sum(), line()

    with gathers("default") as caught:
        for _ in range(2):
            loss, at = forward(False)
            loss.backward()
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, at)]
    assert "aten.sort" in str(caught[0].message)
    assert "the backward of double" in str(caught[0].message)
    loss, at = forward("all")
    with pytest.raises(NotImplementedError, match=f"{__file__}:{at}"):
        loss.backward()


def test_a_report_lists_every_message_and_gather(ms_mesh):
    model = randomized(nn.Sequential(nn.Conv1d(4, 2, 3, padding=1), nn.Conv1d(2, 2, 1)))
    with gathers(), Traffic() as traffic, report() as found:
        with on_mesh(ms_mesh):
            for _ in range(2):
                y, at = model(shard(X, -1).requires_grad_()), line()
            gathered, gather_at = GATHER["sort"](y), GATHER["sort"].__code__.co_firstlineno
            loss = gathered.sum()
        loss.backward()
        y.full_tensor()
        dist.all_reduce(randn(5))
    y.full_tensor()

    rows = {(row.kind, row.operator, row.backward): row for row in found.rows}
    edge = 3 * 4 * 8
    for kind in ("send", "recv"):
        assert rows[kind, "conv1d", False][4:] == (f"{__file__}:{at}", 2, 2 * edge)
        assert rows[kind, "conv1d", True][4:] == (f"{__file__}:{at}", 1, edge)
    assert rows["gather", "sort", False][4:] == (f"{__file__}:{gather_at}", 1, y.nbytes)
    assert rows["all_gather", "full_tensor", False].count == 1
    assert rows["all_reduce", "all_reduce", False].bytes == 5 * 8
    assert rows["all_reduce", "parameters' gradients", True].count == 1
    assert sum(r.count for r in found.rows if r.kind != "gather") == traffic.messages.total()
    header, *lines = str(found).splitlines()
    assert header.split() == ["kind", "operator", "module", "line", "count", "bytes"]
    assert len(lines) == len(found.rows) and "conv1d (backward)" in str(found)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_report_names_the_call_whose_regular_operand_gets_a_gradient(ms_mesh):
    position = randn(4, 7).requires_grad_()
    with report() as found:
        with on_mesh(ms_mesh, strict="all"):
            loss, at = (shard(X, -1) * position).sum(), line()
        loss.backward()
    rows = [row for row in found.rows if row.kind == "all_gather"]
    assert [(r.operator, r.backward, r.site) for r in rows] == [("mul", True, f"{__file__}:{at}")]
    assert_close(position.grad, X.sum(0))
