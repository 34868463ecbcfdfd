"""`flex_attention` on DTensors has the values and gradients of attention written out."""

import warnings

import pytest
import torch
import torch.nn.attention.flex_attention as flex
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.testing import assert_close

from helpers.one_process import whole
from helpers.ranks import DEVICE, randn
from modestack.distributed import GatherWarning, on_mesh, shard

pytestmark = [
    pytest.mark.skipif(DEVICE not in ("cpu", "cuda"), reason="torch refuses other devices"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]
LENGTH = 7


def operands(heads, key_heads):
    return [randn(2, n, LENGTH, 4, seed=seed) for seed, n in enumerate([heads, *[key_heads] * 2])]


def biased(slopes):
    return lambda score, b, h, row, column: score + slopes[h] * (row - column) * (b + 1)


def within(documents):
    return lambda b, h, row, column: (documents[row] == documents[column]) & (row >= column)


def written_out(query, key, value, score_mod, mask_mod):
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT / 2
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *indices).masked_fill(~mask_mod(*indices), -torch.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def sharded(dim, tensors, score_mod, mask, func=flex.flex_attention):
    tensors = [shard(tensor, dim) for tensor in tensors]
    out, more = func(
        *tensors, score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
    )
    assert out.placements == (Shard(dim),)
    return out, more.lse


@pytest.mark.ranks(3)
def test_the_functions_get_indices_in_the_whole(ms_mesh):
    mask_mod, score_mod = within(torch.arange(LENGTH) // 4), biased(randn(6))
    mask = flex.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, DEVICE, BLOCK_SIZE=2)
    for dim, key_heads in [(0, 6), (1, 6), (1, 2), (2, 3)]:
        tensors = operands(6, key_heads)
        with on_mesh(ms_mesh, strict="all"):
            results = sharded(dim, tensors, score_mod, mask)
        assert_close([*map(whole, results)], written_out(*tensors, score_mod, mask_mod))


@pytest.mark.ranks(3)
def test_a_mask_that_has_only_blocks_counts(ms_mesh):
    counts, diagonal = torch.ones(1, 1, 4).int(), torch.arange(4).int()[:, None].repeat(1, 1, 1, 4)
    mask = flex.BlockMask.from_kv_blocks(counts, diagonal, BLOCK_SIZE=2, seq_lengths=(LENGTH,) * 2)
    tensors, score_mod = operands(3, 3), biased(randn(3))
    with on_mesh(ms_mesh, strict="all"):
        results = sharded(2, tensors, score_mod, mask)
    expected = written_out(*tensors, score_mod, lambda b, h, row, column: row // 2 == column // 2)
    assert_close([*map(whole, results)], expected)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("dim", "heads"), [(1, 2), (2, 3), (2, 1)])
def test_gradients_reach_a_tensor_that_score_mod_captures(ms_mesh, monkeypatch, dim, heads):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It forbids backward on cpu.
    *tensors, slopes = learned = [
        t.requires_grad_() for t in (*operands(heads, heads), randn(heads))
    ]
    mask_mod = within(torch.arange(LENGTH) // 4)
    mask = flex.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, DEVICE)

    def gradients(results):
        return torch.autograd.grad(sum(result.sin().sum() for result in results), learned)

    with on_mesh(ms_mesh), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GatherWarning)
        actual = gradients(sharded(dim, tensors, biased(slopes), mask))
    assert_close(actual, gradients(written_out(*tensors, biased(slopes), mask_mod)))
    assert any(warning.category is GatherWarning for warning in caught) == (heads == 1)


@pytest.mark.ranks(3)
@pytest.mark.slow
def test_a_compiled_call_a_captured_dtensor_and_regular_operands(ms_mesh):
    tensors, slopes = operands(3, 3), randn(3)
    expected = written_out(*tensors, biased(slopes), flex.noop_mask)
    compiled = torch.compile(flex.flex_attention, backend="aot_eager")
    with on_mesh(ms_mesh):
        assert_close([*map(whole, sharded(2, tensors, biased(slopes), None, compiled))], expected)
        with pytest.warns(GatherWarning):
            results = sharded(2, tensors, biased(shard(slopes, 0)), None)
        assert_close([*map(whole, results)], expected)
        assert_close(
            flex.flex_attention(*tensors),
            F.scaled_dot_product_attention(*tensors),
        )
