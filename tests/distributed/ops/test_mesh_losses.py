"""Every loss in torch.nn.functional gives the value and gradients of one process."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

from helpers.one_process import compare, whole
from helpers.ranks import DEVICE, grid, on_2_3_and_4_ranks, randn
from modestack.distributed import on_mesh, shard

pytestmark = pytest.mark.filterwarnings("ignore:.*(size_average|batch size)")

CLASSES = 4
WEIGHT = randn(CLASSES).abs()


def other(x, seed=1):
    return randn(*x.shape, seed=seed)


def signs(*shape):
    return randn(*shape, seed=2).sign()


def labels(x, ignored=None):
    found = other(x).argmax(1)
    if ignored is not None:
        found[:2] = ignored  # all that the first rank holds, for some sizes
    return found


LOSSES = {
    "binary_cross_entropy": lambda x: (x.sigmoid(), other(x).sigmoid(), WEIGHT),
    "binary_cross_entropy_with_logits": lambda x: (x, other(x).sigmoid(), WEIGHT),
    "cosine_embedding_loss": lambda x: (x, other(x), signs(len(x))),
    "cross_entropy": lambda x: (x, labels(x)),
    "gaussian_nll_loss": lambda x: (x, other(x), x.exp()),
    "hinge_embedding_loss": lambda x: (x, signs(*x.shape)),
    "huber_loss": lambda x: (x, other(x)),
    "kl_div": lambda x: (x.log_softmax(1), other(x).softmax(1)),
    "l1_loss": lambda x: (x, other(x)),
    "margin_ranking_loss": lambda x: (x, other(x), signs(*x.shape)),
    "mse_loss": lambda x: (x, other(x)),
    "multi_margin_loss": lambda x: (x, labels(x), 2, 0.5, WEIGHT),
    "multilabel_margin_loss": lambda x: (x, other(x).argsort(1) - 1),
    "multilabel_soft_margin_loss": lambda x: (x, other(x).sigmoid().round()),
    "nll_loss": lambda x: (x, labels(x)),
    "poisson_nll_loss": lambda x: (x, other(x).abs()),
    "smooth_l1_loss": lambda x: (x, other(x)),
    "soft_margin_loss": lambda x: (x, signs(*x.shape)),
    "triplet_margin_loss": lambda x: (x, other(x), x.square()),
    "triplet_margin_with_distance_loss": lambda x: (x, other(x), x.square()),
}

CLASS_LOSSES = {
    "ignored": lambda x: F.cross_entropy(x, labels(x, -100)),
    "weighted": lambda x: F.cross_entropy(x, labels(x), WEIGHT),
    "smoothed": lambda x: F.cross_entropy(x, labels(x, 1), WEIGHT, None, 1, label_smoothing=0.2),
    "probabilities": lambda x: F.cross_entropy(x, (x + other(x)).softmax(1), WEIGHT),
    "nll": lambda x: F.nll_loss(x, labels(x, 2), WEIGHT, ignore_index=2),
    "legacy": lambda x: F.nll_loss(x, labels(x), size_average=False),
    "sharded labels": lambda x: F.cross_entropy(x, (x + other(x)).argmax(1), ignore_index=0),
}


def test_every_loss_is_in_a_table():
    known = {name for name in dir(F) if name.endswith("_loss")}
    assert known - set(LOSSES) == {"ctc_loss"}


@on_2_3_and_4_ranks
@pytest.mark.parametrize("name", LOSSES)
def test_losses_on_a_sharded_batch(ms_mesh, ranks, name):
    for reduction in ("mean", "sum", "none", *["batchmean"] * (name == "kl_div")):

        def loss(x, reduction=reduction):
            return getattr(F, name)(*LOSSES[name](x), reduction=reduction)

        result, traffic = compare(ms_mesh, loss, randn(4, CLASSES), 0)
        assert traffic.bytes.total() <= 64
        assert result.placements[0].is_shard() == (reduction == "none")


@on_2_3_and_4_ranks
@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_class_losses_divide_by_the_whole_batch(ms_mesh, ranks, name):
    for shape, dim in [((5, CLASSES), 0), ((3, CLASSES, 2, 5), -1), ((3, CLASSES, 2), 2)]:
        _, traffic = compare(ms_mesh, CLASS_LOSSES[name], randn(*shape), dim)
        assert traffic.bytes.total() <= 64
    compare(ms_mesh, CLASS_LOSSES[name], randn(5, CLASSES), 0, twice=True)
    compare(ms_mesh, CLASS_LOSSES[name], randn(5, CLASSES), 1, strict=False)
    if ranks == 4:
        compare(grid(), CLASS_LOSSES[name], randn(3, CLASSES, 5), (0, 2))


@pytest.mark.ranks(2)
def test_ctc_loss(ms_mesh):
    targets = torch.tensor([[1, 2], [3, 1], [2, 2]])

    def loss(x):
        return F.ctc_loss(x.log_softmax(2), targets, (6, 5, 6), (2, 1, 2))

    compare(ms_mesh, loss, randn(6, 3, CLASSES), 1, strict=False)


@pytest.mark.ranks(2)
@pytest.mark.skipif(DEVICE != "cpu", reason="a bad label ends the process on an accelerator")
def test_a_bad_label_on_one_rank_raises_on_all(ms_mesh):
    with on_mesh(ms_mesh), pytest.raises(IndexError, match="out of bounds"):
        F.cross_entropy(shard(randn(4, 3), 0), shard(torch.tensor([0, 1, 2, 3]), 0))


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:on_mesh has no sharding rule for aten.slice")
def test_reading_a_sharded_mean_gives_the_whole(ms_mesh):
    x = randn(7, 2)
    with on_mesh(ms_mesh):
        sharded = shard(x, 0)
        results = [sharded.mean(), sharded.sum(), sharded.max(), sharded.norm(), sharded[6:, 0]]
        assert f"{sharded.mean():.4f}" == f"{x.mean():.4f}"
        assert sharded.tolist() == x.tolist()
        assert (sharded == x[6, 1]).any() and not (sharded > x.min()).all()
    expected = [x.mean(), x.sum(), x.max(), x.norm(), x[6:, 0]]
    assert [r.item() for r in results] == pytest.approx([e.item() for e in expected])


@pytest.mark.ranks(2)
def test_a_partial_made_outside_is_reduced_before_use(ms_mesh):
    x = randn(4, 3)
    partial = DTensor.from_local(x.chunk(2)[ms_mesh.get_local_rank()], ms_mesh, [Shard(0)]).sum(0)
    assert partial.placements[0].is_partial()
    with on_mesh(ms_mesh):
        assert partial[1].item() == pytest.approx(x.sum(0)[1].item())
        assert (partial + 1).mean().item() == pytest.approx((x.sum(0) + 1).mean().item())
        assert partial.mean().item() == pytest.approx(x.sum(0).mean().item())
        assert partial.add_(1).tolist() == pytest.approx((x.sum(0) + 1).tolist())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dtype", "value"), [(torch.uint8, 200), (torch.int64, 2**24 + 1)])
def test_a_loss_on_integers_is_exact(ms_mesh, dtype, value):
    x, zeros = torch.full((5,), value, dtype=dtype), torch.zeros(5, dtype=dtype)
    with on_mesh(ms_mesh):
        loss = F.l1_loss(shard(x, 0), zeros, reduction="sum")
    assert_close(whole(loss), F.l1_loss(x, zeros, reduction="sum"))
