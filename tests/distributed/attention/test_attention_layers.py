"""`nn.MultiheadAttention`, the Transformer layers and attention written out keep their shards."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.testing import assert_close

from helpers.attention_checks import REGULAR, compare_all
from helpers.one_process import compare, randomized, whole
from helpers.ranks import DEVICE, grid, on_2_3_and_4_ranks, randn
from modestack.distributed import on_mesh, shard


def written_out(query, key, value):
    future = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).triu(1)
    return (query @ key.mT / 2).masked_fill(future, -torch.inf).softmax(-1) @ value


@on_2_3_and_4_ranks
def test_attention_written_out_keeps_its_queries_sharded(ms_mesh, ranks):
    for leading, rows, keys in [((2, 3), 7, 5), ((), 2, 7), ((1,), 5, 2)]:
        operands = [randn(*leading, n, 4, seed=seed) for seed, n in enumerate([rows, keys, keys])]
        out, traffic = compare_all(ms_mesh, written_out, operands, [-2] * 3)
        assert out.placements == (Shard(len(leading)),)
        assert set(traffic.messages) == {"send", "recv"}
        compare_all(ms_mesh, written_out, operands, [-2] * 3, twice=True)
        compare_all(ms_mesh, written_out, operands, [-2, REGULAR, None])
    for dim in (0, 1):
        out, traffic = compare_all(ms_mesh, written_out, [randn(2, 5, 3, 4)] * 3, [dim] * 3)
        assert out.placements == (Shard(dim),)
        assert not traffic.messages


@on_2_3_and_4_ranks
def test_batched_products(ms_mesh, ranks):
    bias, left, right = randn(5, 1, 7), randn(5, 4, 3, seed=1), randn(5, 3, 7, seed=2)
    for dims in [(1, 1), (1, 2), (1, 0), (0, 2), (REGULAR, 0), (1, REGULAR)]:
        compare_all(ms_mesh, torch.bmm, [left, right], dims)
        scaled = partial(torch.baddbmm, beta=0.5, alpha=3)
        compare_all(ms_mesh, scaled, [bias, left, right], (REGULAR, *dims))
    ignoring = partial(torch.baddbmm, bias * torch.nan, beta=0)
    compare_all(ms_mesh, ignoring, [left, right], (1, 2))
    compare_all(ms_mesh, torch.matmul, [left[:, None], right], (2, 2))
    lowered = torch.autocast(DEVICE, torch.bfloat16)(torch.matmul)
    compare_all(ms_mesh, lowered, [left.float(), right.bfloat16()], (1, 1), atol=0.1, rtol=0.05)


@pytest.mark.ranks(3)
def test_attention_written_with_einsum(ms_mesh):
    heads, shared, scores = randn(2, 3, 7, 4), randn(2, 5, 4, seed=1), randn(2, 3, 7, 5, seed=2)
    for equation, operands, dims, along in [
        ("b h i d, b h j d -> b h i j", [heads, heads.cos()], (2, 2), 2),
        ("bhid,bjd->bihj", [heads, shared], (2, 1), 1),
        ("...ij,...jd->...id", [scores, shared[0]], (2, 0), 2),
        ("bjd,bhij->bihd", [shared, scores], (1, 2), 1),
        ("...id,jd", [heads, shared[0]], (2, 0), 2),
    ]:
        out, traffic = compare_all(ms_mesh, partial(torch.einsum, equation), operands, dims)
        assert out.placements == (Shard(along),)
        assert "allgather" not in "".join(traffic.messages).replace("_", "")
    for equation in ("bid,bjd->bijk", "bd,bjd->bj", "bid,bjd->bii", "b1d,bjd->b1j"):
        with on_mesh(ms_mesh), pytest.raises(RuntimeError, match="einsum"):
            torch.einsum(equation, shard(shared, 1), shard(shared, 1))


@pytest.mark.ranks(4)
def test_attention_written_out_on_a_grid_of_ranks(ms_mesh):
    operands = [randn(3, 2, 5, 4, seed=seed) for seed in range(3)]
    for dims in [(0, 2), (2, 1), (2, 2), (None, 2)]:
        compare_all(grid(), written_out, operands, [dims] * 3)


class SelfAttention(nn.Module):
    def __init__(self, heads, arguments, **options):
        super().__init__()
        self.layer = nn.MultiheadAttention(6, heads, batch_first=True, **options)
        self.arguments = arguments

    def forward(self, x):
        return [result for result in self.layer(x, x, x, **self.arguments) if result is not None]


def padding(batch, length):
    return torch.arange(length) >= length - torch.arange(batch)[:, None]


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


@on_2_3_and_4_ranks
@pytest.mark.parametrize("dim", [0, 1], ids=["batch", "sequence"])
@pytest.mark.parametrize("weights", [False, True])
def test_multi_head_attention(ms_mesh, ranks, dim, weights):
    for heads, arguments, options in [
        (3, {}, {}),
        (1, {"attn_mask": future(7), "is_causal": True}, {"bias": False}),
        (2, {"attn_mask": future(7), "key_padding_mask": padding(2, 7)}, {}),
        (2, {"average_attn_weights": False}, {"add_bias_kv": True, "add_zero_attn": True}),
    ]:
        layer = randomized(SelfAttention(heads, {**arguments, "need_weights": weights}, **options))
        out, _ = compare(ms_mesh, layer, randn(2, 7, 6) / 4, dim, strict="all")
        assert out.placements == (Shard(dim),)


@pytest.mark.ranks(3)
def test_multi_head_attention_on_a_sharded_batch_sends_only_gradients(ms_mesh):
    layer = randomized(nn.MultiheadAttention(6, 2, kdim=3, vdim=4)).requires_grad_(False)
    operands = [randn(5, 4, 6), randn(7, 4, 3), randn(7, 4, 4), padding(4, 7)]
    _, traffic = compare_all(ms_mesh, layer, operands, [1, 1, 1, 0])
    assert not traffic.messages
    compare_all(ms_mesh, layer, operands, [0, 0, 0, 1])
    unbatched = [operand[:, 0] for operand in operands[:3]]
    compare_all(ms_mesh, layer, unbatched, [0, REGULAR, REGULAR])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dim", [0, 1], ids=["batch", "sequence"])
def test_a_whole_transformer(ms_mesh, dim):
    torch.manual_seed(0)
    model = nn.Transformer(6, 2, 1, 1, 8, dropout=0.0, batch_first=True, dtype=torch.float64)
    reference, inputs = copy.deepcopy(model), [randn(4, 7, 6), randn(4, 5, 6, seed=1)]
    masks = {"tgt_mask": future(5), "src_key_padding_mask": padding(4, 7)}
    expected = reference(*inputs, **masks)
    expected.sin().sum().backward()
    with on_mesh(ms_mesh, strict="all"):
        out = model(*(shard(x, dim) for x in inputs), **masks)
        out.sin().sum().backward()
        with torch.no_grad():
            evaluated = model.eval()(*(shard(x, dim) for x in inputs), **masks)
    assert out.placements == evaluated.placements == (Shard(dim),)
    assert_close([whole(out), whole(evaluated)], [expected] * 2)
    assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))


@pytest.mark.skipif(DEVICE == "cpu", reason="needs an accelerator")
@pytest.mark.ranks(3)
def test_a_warm_step_never_waits_for_the_device(ms_mesh):
    x, device = randn(2, 7, 6), torch.get_device_module(DEVICE)
    masks = [{"attn_mask": future(7), "is_causal": True}, {"key_padding_mask": padding(2, 7)}]
    layers = [
        randomized(SelfAttention(heads, {**mask, "need_weights": weights}, dropout=0.1))
        for heads, weights in [(3, False), (1, False), (2, True)]
        for mask in masks
    ]
    try:
        for mode in ("default", "error"):
            device.set_sync_debug_mode(mode)
            for layer in layers:
                with on_mesh(ms_mesh, strict="all"):
                    loss = layer(shard(x, 1))[0].sum()
                loss.backward()
    finally:
        device.set_sync_debug_mode("default")
    assert all(p.grad.isfinite().all() for layer in layers for p in layer.parameters())
