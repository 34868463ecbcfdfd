"""Sharded `scaled_dot_product_attention` has the values and gradients of one process."""

import random
from functools import partial
from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import modestack as ms
from benchmarks.traffic import Traffic
from helpers.attention_checks import REGULAR, compare_all
from helpers.one_process import whole
from helpers.ranks import DEVICE, grid, on_2_3_and_4_ranks, randn
from modestack.distributed import on_mesh, shard

attention = F.scaled_dot_product_attention
causal = partial(attention, is_causal=True)
grouped = partial(attention, enable_gqa=True)


def qkv(batch, heads, rows, keys=None, key_heads=None, dtype=torch.float64):
    sizes = batch, key_heads or heads, keys or rows
    shapes = [(batch, heads, rows, 4), (*sizes, 4), (*sizes, 4)]
    return [randn(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def allowed(*shape):
    """A boolean mask in which, if there are several, the first query sees nothing."""
    mask = randn(*shape, seed=5) > -0.5
    mask[..., 0] = True
    mask[..., 0, :] &= shape[-2] == 1
    return mask


@on_2_3_and_4_ranks
def test_a_sharded_batch_or_sharded_heads_need_no_message(ms_mesh, ranks):
    for dim, operands in [
        (0, qkv(5, 2, 3)),
        (1, qkv(2, 5, 3)),
        (0, qkv(2, 1, 3)),
        (1, qkv(2, 1, 3)),
    ]:
        for func, mask in [
            (causal, []),
            (attention, [allowed(3, 3)]),
            (attention, [allowed(len(operands[0]), 1, 1, 3)]),
        ]:
            out, traffic = compare_all(
                ms_mesh, func, operands + mask, [dim] * 3 + [REGULAR] * len(mask)
            )
            assert out.placements == (Shard(dim),)
            assert not traffic.messages
    _, traffic = compare_all(ms_mesh, grouped, qkv(1, 2 * ranks, 3, key_heads=ranks), [1] * 3)
    assert not traffic.messages


@on_2_3_and_4_ranks
@pytest.mark.parametrize("units", ["heads", "batch", "one head", "neither"])
def test_a_sharded_sequence_stays_sharded(ms_mesh, ranks, units):
    sizes = {"heads": (1, ranks), "batch": (ranks, 1), "one head": (1, 1), "neither": (1, 5)}[units]
    for rows, keys in [(7, 7), (2, 5), (9, 2), (1, 1)]:
        for func in (partial(attention, scale=0.3), causal):
            out, traffic = compare_all(ms_mesh, func, qkv(*sizes, rows, keys), [2] * 3)
            assert out.placements == (Shard(2),)
            assert set(traffic.messages) <= {"send", "recv"}


@on_2_3_and_4_ranks
@pytest.mark.slow_on_sim
def test_masks_of_every_shape_and_placement(ms_mesh, ranks):
    operands = qkv(ranks, ranks, 7, 5)
    for shape, dims in [
        ((7, 5), (REGULAR, 0, 1)),
        ((ranks, 1, 7, 5), (REGULAR, None, 0, 2)),
        ((1, ranks, 7, 5), (REGULAR, 1)),
        ((ranks, 1, 1, 5), (REGULAR, 3)),
        ((1, 1, 7, 1), (2,)),
    ]:
        boolean = allowed(*shape)
        for dim in dims:
            for mask in (boolean, randn(*shape).masked_fill(~boolean, -inf)):
                compare_all(ms_mesh, attention, [*operands, mask], [2, 2, 2, dim])
    expanded = allowed(ranks, 1, 1, 5).expand(-1, ranks, 7, -1)
    compare_all(ms_mesh, partial(attention, attn_mask=expanded), operands, [2] * 3)


@pytest.mark.ranks(3)
def test_long_sequences_go_in_several_tiles(ms_mesh):
    compare_all(ms_mesh, causal, qkv(1, 2, 790), [2] * 3)
    compare_all(ms_mesh, attention, [*qkv(1, 2, 400, 9), randn(400, 9)], [2, 2, 2, REGULAR])


@on_2_3_and_4_ranks
def test_grouped_heads(ms_mesh, ranks):
    for heads, key_heads in [(2 * ranks, ranks), (4, 1), (10, 2), (10, 5), (2, 2)]:
        for dim in (1, 2):
            func = partial(grouped, is_causal=heads == 10)
            out, _ = compare_all(ms_mesh, func, qkv(1, heads, 5, key_heads=key_heads), [dim] * 3)
            assert out.placements == (Shard(dim),)


@on_2_3_and_4_ranks
@pytest.mark.slow_on_sim
def test_operands_that_are_placed_differently_or_broadcast(ms_mesh, ranks):
    q, k, v = qkv(2, 2, 5, 7)
    for dims in [(2, REGULAR, None), (REGULAR, 2, 2), (0, 2, 1), (2, 1, 0), (3, 3, 3), (None,) * 3]:
        compare_all(ms_mesh, attention, [q, k, v], dims)
    compare_all(ms_mesh, causal, [q, k, v], (2, REGULAR, REGULAR))
    for operands in [(q[0, 0], k[0, 0], v[0, 0, :, :3]), (q, k[:1], v[0]), (q[:, :1], k, v)]:
        compare_all(ms_mesh, attention, operands, [-2] * 3)
    _, traffic = compare_all(ms_mesh, attention, [q, k, v], (2, REGULAR, REGULAR), frozen=(1, 2))
    assert not traffic.messages


@on_2_3_and_4_ranks
def test_double_backward_is_right_where_torch_has_it(ms_mesh, ranks):
    with sdpa_kernel(SDPBackend.MATH):
        for heads, rows, dim in [(ranks, 5, 2), (2, 5, 1), (1, 5, 2), (5, 2, 2)]:
            compare_all(ms_mesh, causal, qkv(1, heads, rows), [dim] * 3, twice=True)
        operands = [*qkv(1, 2, 2), randn(2, 2)]
        compare_all(ms_mesh, attention, operands, [2, 2, 2, REGULAR], twice=True)
        compare_all(ms_mesh, attention, operands, [2, 2, 2, 0], twice=True, frozen=(0, 1))


@pytest.mark.ranks(3)
def test_double_backward_of_a_fused_kernel_raises_on_every_rank(ms_mesh):
    if DEVICE != "cpu":
        pytest.skip("float64 has a fused kernel only on cpu")
    with on_mesh(ms_mesh):
        x = shard(randn(1, 1, 2, 4), 2).requires_grad_()
        (grad,) = torch.autograd.grad(attention(x, x, x).square().sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="not implemented"):
            grad.sum().backward()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("heads", "dim"), [(3, 1), (3, 2), (2, 2)])
def test_backward_drops_the_weights_that_forward_dropped(ms_mesh, heads, dim):
    """With the identity for values, the result is the weights, which shows the dropped ones."""
    q, k = (
        randn(1, 1, 24, 4, seed=seed).repeat(1, heads, 1, 1).requires_grad_() for seed in (0, 1)
    )
    v = torch.eye(24, dtype=torch.float64).repeat(1, heads, 1, 1).requires_grad_()
    with on_mesh(ms_mesh, strict="all"):
        out, again = (causal(*(shard(t, dim) for t in (q, k, v)), dropout_p=0.5) for _ in range(2))
        loss = out.sin().sum()
    state = (
        torch.get_device_module(DEVICE).get_rng_state if DEVICE != "cpu" else torch.get_rng_state
    )
    before = state()
    grads = torch.autograd.grad(loss, (q, k, v))
    assert torch.equal(state(), before)
    kept = whole(out) != 0
    assert 0.4 < kept.sum() / (heads * 24 * 25 / 2) < 0.6
    assert not torch.equal(kept[0, 0], kept[0, 1])
    assert not torch.equal(kept, whole(again) != 0)
    expected = (causal(q, k, v.detach()) * kept * 2) @ v
    assert_close(whole(out), expected)
    assert_close(grads, torch.autograd.grad(expected.sin().sum(), (q, k, v)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("heads", [3, 2])
def test_autocast_checkpoints_and_inference(ms_mesh, heads):
    operands = [*qkv(1, heads, 7, dtype=torch.float32), randn(1, heads, 7, 7).float()]
    dims = [2, 2, 2, REGULAR]
    lowered = torch.autocast(DEVICE, torch.bfloat16)(attention)
    out, _ = compare_all(ms_mesh, lowered, operands, dims, atol=0.05, rtol=0.05)
    assert out.dtype == torch.bfloat16
    operands = qkv(1, heads, 7)
    compare_all(ms_mesh, partial(ms.checkpoint, causal, use_reentrant=False), operands, dims[:3])
    with torch.inference_mode(), on_mesh(ms_mesh, strict="all"):
        out = causal(*(shard(t, 2) for t in operands))
    assert_close(whole(out), causal(*operands))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("heads", [3, 1, 2])
def test_the_result_lies_in_memory_as_in_one_process(ms_mesh, heads):
    x = randn(1, 6, heads, 8, dtype=torch.float32).transpose(1, 2)
    with on_mesh(ms_mesh, strict="all"):
        out = causal(*[shard(x, 2)] * 3)
    assert out.transpose(1, 2).is_contiguous() == causal(x, x, x).transpose(1, 2).is_contiguous()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_torchs_causal_biases(ms_mesh, bias):
    operands, mask = qkv(1, 2, 4, 7), bias(4, 7)
    with on_mesh(ms_mesh, strict="all"):
        out = attention(*(shard(t, 2) for t in operands), mask)
    seen = torch.ones(4, 7, dtype=torch.bool).tril(3 if bias is causal_lower_right else 0)
    assert_close(whole(out), attention(*operands, seen))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
@pytest.mark.slow_on_sim
def test_random_calls_on_a_grid_of_ranks(ms_mesh, seed):
    rng = random.Random(seed)
    for _ in range(12):
        batch, key_heads, rows, keys = (rng.randint(1, n) for n in (4, 4, 7, 7))
        heads = key_heads * rng.randint(1, 3)
        operands = qkv(batch, heads, rows, keys, key_heads)
        dims = [(rng.choice([None, 0, 1, 2, 2]), rng.choice([0, 1, 2, 2]))] * 3
        if key_heads == 1:
            dims[1:] = [tuple(None if dim == 1 else dim for dim in dims[0])] * 2
        kind = rng.choice(["plain", "causal", "boolean", "float"])
        shape = *(rng.choice([1, size]) for size in (batch, heads, rows)), keys
        masks = {"boolean": [allowed(*shape)], "float": [randn(*shape)]}.get(kind, [])
        func = partial(grouped, is_causal=kind == "causal")
        compare_all(grid(), func, operands + masks, dims + [REGULAR] * len(masks))


BAD_CALLS = {
    "features": lambda x: attention(x, randn(1, 2, 2, 3), x),
    "heads": lambda x: attention(x, randn(1, 3, 2, 4), randn(1, 3, 2, 4)),
    "groups": lambda x: grouped(x, randn(1, 3, 2, 4), randn(1, 3, 2, 4)),
    "dtypes": lambda x: attention(x, x.float(), x),
    "mask's shape": lambda x: attention(x, x, x, randn(3, 2)),
    "mask's dtype": lambda x: attention(x, x, x, randn(2, 2).long()),
    "dropout": lambda x: attention(x, x, x, dropout_p=2.0),
}


@pytest.mark.ranks(3)
def test_bad_arguments_raise_on_every_rank_before_any_message(ms_mesh):
    x = randn(1, 2, 2, 4)  # The last rank's shard is empty.
    for call in BAD_CALLS.values():
        with pytest.raises((RuntimeError, ValueError)) as expected:
            call(x)
        with Traffic() as traffic, on_mesh(ms_mesh), pytest.raises(expected.type):
            call(shard(x, 2))
        assert not traffic.messages
