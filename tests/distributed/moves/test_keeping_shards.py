"""What models do along the sharded dim gives no rank a whole activation, forward or backward."""

import contextlib
import warnings

import pytest
import torch
from torch.testing import assert_close

from benchmarks.memory import LiveBytes
from benchmarks.traffic import Traffic
from helpers.moving_cases import CASES, WAITING
from helpers.one_process import compare, whole
from helpers.ranks import DEVICE, grid, randn
from modestack.distributed import GatherWarning, on_mesh, shard


@contextlib.contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"The case is {case!r}.")
        raise


def check(mesh, height, twice=False):
    x = randn(2, 4, height, 6)
    for name, func in (CASES | WAITING).items():
        with naming(name):
            # Torch's formula for the second derivative loops over the dim. On sim, under torch
            # 2.11, so does that for the first.
            if name == "cumprod" and (twice or torch.__version__ < "2.12"):
                with warnings.catch_warnings(action="ignore", category=GatherWarning):
                    compare(mesh, func, x, 2, strict=False, twice=twice)
                continue
            result, _ = compare(mesh, func, x, 2, strict="all", twice=twice)
            assert result.numel() <= x.numel() // 4 or result.to_local().numel() < result.numel()


@pytest.mark.slow_on_sim
@pytest.mark.ranks(3, timeout=300)
def test_values_and_gradients_equal_one_process(ms_mesh):
    check(ms_mesh, 10)


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=300)
def test_second_derivatives_equal_one_process(ms_mesh):
    check(ms_mesh, 12, twice=True)


@pytest.mark.ranks(2)
def test_a_gradient_of_zeros_that_has_no_memory(ms_mesh):
    """Torch gives one for `sgn`, and so for the second derivative of `abs`."""
    x = randn(2, 4, 11, 6)
    for func in (
        lambda x: x.sin().sgn(),
        lambda x: x.sgn() * x,
        lambda x: x.sum(2).sgn() + x.sum(2),
        lambda x: x.diff(dim=2).abs().mean(),
        lambda x: x.norm(p=1, dim=2),
    ):
        for twice in (False, True):
            compare(ms_mesh, func, x, 2, strict="all", twice=twice)


@pytest.mark.skipif(DEVICE == "sim", reason="on sim, all zeros have memory")
@pytest.mark.ranks(3)
def test_a_gradient_of_zeros_is_never_whole(ms_mesh):
    x, parts = randn(2, 600, 4), []
    with on_mesh(ms_mesh, strict="all"):
        hidden = shard(x, 1).requires_grad_().sin()
        hidden.register_hook(lambda grad: parts.append(grad.to_local()))
        hidden.sgn().sum().backward()
    assert_close(parts, [x.new_zeros(2, 200, 4)])


@pytest.mark.skipif(DEVICE == "cpu", reason="needs an accelerator")
@pytest.mark.ranks(2, timeout=300)
def test_a_warm_step_never_waits_for_the_device(ms_mesh):
    x, device = randn(2, 4, 10, 6), torch.get_device_module(DEVICE)
    for name, func in CASES.items():
        for mode in ("default", "error"):
            device.set_sync_debug_mode(mode)
            try:
                with naming(name):
                    with on_mesh(ms_mesh):
                        loss = func(shard(x, 2).requires_grad_().clone()).sum()
                    loss.backward()
            finally:
                device.set_sync_debug_mode("default")


@pytest.mark.ranks(3)
def test_the_gradient_of_a_few_elements_is_never_whole(ms_mesh):
    x, few = randn(2, 600, 4), torch.tensor([5, 599])
    for pick in (
        lambda x: x[:, 0],
        lambda x: x[torch.arange(2), few],
        lambda x: x.index_select(1, few),
        lambda x: x.gather(1, few.view(2, 1, 1).expand(2, 1, 4)),
        lambda x: x.max(1).values,
        lambda x: x.topk(2, 2).values,
    ):
        with on_mesh(ms_mesh, strict="all"):
            sharded = shard(x, 1).requires_grad_()
            loss = pick(sharded).sum()
        with LiveBytes() as live:
            sizes = []
            sharded.register_hook(lambda _: sizes.extend(live.sizes.values()))  # noqa: B023
            loss.backward()
        assert 0 < max(sizes) < x.nbytes / 2


@pytest.mark.ranks(3)
def test_a_shift_sends_only_the_rows_that_change_ranks(ms_mesh):
    x = randn(12, 50)
    for shift in (lambda x: x.roll(1, 0), lambda x: torch.cat([x[:1] * 0, x[:-1]])):
        with on_mesh(ms_mesh), Traffic() as traffic:
            result = shift(shard(x, 0))
        assert_close(whole(result), shift(x))
        assert set(traffic.messages) <= {"send", "recv"}
        assert traffic.bytes["recv"] <= 2 * x[0].nbytes + 1  # and a byte to connect


@pytest.mark.ranks(3)
def test_a_loop_over_the_sharded_dim_is_a_gather(ms_mesh):
    x = randn(2, 8, 3)
    with on_mesh(ms_mesh, strict="all"):
        sharded = shard(x, 1)
        for t in (0, -1) * 8:
            assert_close(whole(sharded[:, t]), x[:, t])
    with on_mesh(ms_mesh), pytest.warns(GatherWarning, match="one index after another") as caught:
        steps = [sharded[:, t] for t in range(8)]
    assert len(caught) == 1
    assert_close([whole(step) for step in steps], list(x.unbind(1)))


@pytest.mark.ranks(3)
def test_a_bad_index_is_refused_on_every_rank(ms_mesh):
    if DEVICE != "cpu":
        pytest.skip("an accelerator ends the process")
    with on_mesh(ms_mesh):
        x = shard(randn(4, 3), 0)
        for index in (torch.tensor([0, 4]), shard(torch.tensor([0, 1, -5]), 0)):
            with pytest.raises(IndexError, match="out of bounds"):
                x[index]
            with pytest.raises(IndexError, match="out of bounds"):
                x[index] = 1.0
        with pytest.raises(IndexError, match="out of bounds"):
            x.index_select(0, torch.tensor([-1]))
        with pytest.raises(IndexError, match="mask"):
            x[torch.ones(5, dtype=torch.bool)]
        with pytest.raises(RuntimeError, match="broadcast"):
            x[torch.tensor([0, 3])] = randn(3, 3)
        assert_close(whole(x), randn(4, 3))


@pytest.mark.ranks(3)
def test_a_write_through_windows_that_overlap_is_an_error(ms_mesh):
    with on_mesh(ms_mesh):
        x = shard(randn(9), 0)
        windows = x.unfold(0, 3, 1)
        x.mul_(2)
        assert_close(whole(windows), 2 * randn(9).unfold(0, 3, 1))
        with pytest.raises(NotImplementedError, match="Clone it first"):
            windows[2, 2].zero_()


@pytest.mark.ranks(3)
def test_a_write_outside_the_block_warns_if_a_view_or_its_base_would_miss_it(ms_mesh):
    with warnings.catch_warnings(action="error"):
        with on_mesh(ms_mesh):
            x, unlinked = shard(randn(2, 9), 1), shard(randn(2, 9), 1)
            view = x[:, 2:]
            view += 1
            x[0] = 0
            unlinked[:, 2:].mul_(2)
        unlinked.add_(1)
        x.requires_grad_(False)
    for write in (view.zero_, lambda: x.__imul__(2), lambda: x.__setitem__(0, x[1])):
        with pytest.warns(UserWarning, match="outside on_mesh") as caught:
            write()
        assert [w.filename for w in caught] == [__file__]


@pytest.mark.ranks(4)
def test_both_dims_of_an_image_may_be_sharded():
    x = randn(2, 4, 10, 6)
    for name in ("windows", "class token", "padded batch", "im2col", "diagonal", "mask of rows"):
        with naming(name):
            compare(grid(), (CASES | WAITING)[name], x, (2, 3), strict="all")
