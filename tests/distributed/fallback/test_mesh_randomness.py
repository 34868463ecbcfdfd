"""Random numbers differ between shards and agree between replicas."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import modestack as ms
from helpers.one_process import whole
from helpers.ranks import grid, randn
from modestack.distributed import on_mesh, shard

DRAWS = {
    "bernoulli_": lambda x: x.bernoulli_(0.5),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "dropout": lambda x: F.dropout(x),
    "dropout in place": lambda x: nn.Dropout(inplace=True)(x),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "alpha_dropout": lambda x: F.alpha_dropout(x, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "normal": lambda x: torch.normal(x, 1.0),
    "poisson": lambda x: torch.poisson(x),
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, 9),
    "exponential_": lambda x: x.exponential_(),
    "init": nn.init.kaiming_uniform_,
    "generator": lambda x: x.normal_(generator=torch.Generator().manual_seed(dist.get_rank())),
}

PLAIN_DRAWS = {
    "rand": lambda: torch.rand(32),
    "randperm": lambda: torch.randperm(32),
    "bernoulli_": lambda: torch.empty(64).bernoulli_(0.5),
    "multinomial": lambda: torch.ones(32).multinomial(8),
    "dropout2d": lambda: F.dropout2d(torch.ones(1, 64, 1, 1)),
    "gumbel_softmax": lambda: F.gumbel_softmax(torch.ones(8)),
    "module": lambda: nn.Linear(4, 4).weight.detach(),
    "trunc_normal_": lambda: nn.init.trunc_normal_(torch.empty(64)),
    "orthogonal_": lambda: nn.init.orthogonal_(torch.empty(4, 4)),
    "distribution": lambda: torch.distributions.Beta(2.0, 3.0).sample((8,)),
}


def on_each_rank(tensor):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.detach().tolist())
    return parts


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("seeded_alike", [True, False])
def test_shards_differ_and_replicas_agree(ms_mesh, name, seeded_alike):
    torch.manual_seed(0 if seeded_alike else dist.get_rank())
    with on_mesh(grid(), strict=True):
        first, second = (DRAWS[name](shard(torch.ones(4, 64), (None, 1))) for _ in range(2))
    a, b, c, d = on_each_rank(first.to_local())
    assert a == c != b == d
    assert name == "generator" or not torch.equal(first.to_local(), second.to_local())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", PLAIN_DRAWS)
def test_plain_draws_agree_however_the_ranks_were_seeded(ms_mesh, name):
    with on_mesh(ms_mesh):
        torch.manual_seed(dist.get_rank())
        first, second = PLAIN_DRAWS[name](), PLAIN_DRAWS[name]()
    for a, b in (on_each_rank(first), on_each_rank(second)):
        assert a == b
    assert not torch.equal(first, second)
    a, b = on_each_rank(torch.rand(4))
    assert a != b


@pytest.mark.ranks(3)
def test_ranks_seeded_alike_draw_as_one_process_and_stay_alike(ms_mesh):
    torch.manual_seed(3)
    expected = torch.rand(4), F.dropout(torch.ones(8))
    torch.manual_seed(3)
    with on_mesh(ms_mesh):
        assert_close((torch.rand(4), whole(F.dropout(shard(torch.ones(8), None)))), expected)
        F.dropout(shard(torch.ones(4), 0))  # shards of 2, 2 and 0
    a, b, c = on_each_rank(torch.rand(4))
    assert a == b == c


@pytest.mark.ranks(2)
def test_a_generator_of_ones_own_is_left_alone(ms_mesh):
    def draw():
        return torch.rand(4, generator=torch.Generator().manual_seed(dist.get_rank()))

    expected = draw()
    with on_mesh(ms_mesh):
        assert_close(draw(), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", [0, 1, 3])
def test_channel_dropout_drops_whole_channels(ms_mesh, dim):
    with on_mesh(ms_mesh, strict=True):
        result = whole(F.dropout2d(shard(torch.ones(3, 32, 2, 5), dim)))
    assert_close(result, result[:, :, :1, :1].expand_as(result))
    assert result.unique().tolist() == [0, 2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_redraws_the_same_masks(ms_mesh, reentrant):
    def noisy(x):
        return (F.dropout(x) * torch.rand(4, 1)).sin()

    def gradient(run):
        torch.manual_seed(dist.get_rank())
        x = randn(4, 33).requires_grad_()
        with on_mesh(ms_mesh):
            loss = run(shard(x, 1)).sum()
        loss.backward()
        return x.grad

    recomputed = gradient(lambda x: ms.checkpoint(noisy, x, use_reentrant=reentrant))
    assert_close(recomputed, gradient(noisy))


@pytest.mark.ranks(2)
def test_a_forked_worker_draws_alone(ms_mesh):
    loader = DataLoader(
        range(2 + dist.get_rank()),
        num_workers=1,
        collate_fn=lambda _: torch.rand(1),
        multiprocessing_context="fork",
    )
    with on_mesh(ms_mesh):
        assert len(list(loader)) == 2 + dist.get_rank()
