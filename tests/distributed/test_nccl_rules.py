"""What gloo on a cpu forgives, and NCCL on a GPU does not. sim with simccl has NCCL's rules."""

import contextlib
import copy
import datetime

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

import modestack as ms
from helpers.one_process import compare, randomized
from helpers.ranks import BACKEND, DEVICE, grid, mesh_of, randn
from helpers.spatial_checks import assert_same
from modestack.distributed import halo, on_mesh, shard
from modestack.distributed._base.groups import group_for

needs_accelerator = pytest.mark.skipif(DEVICE == "cpu", reason="needs an accelerator")


@contextlib.contextmanager
def no_host_sync():
    torch.get_device_module(DEVICE).set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.get_device_module(DEVICE).set_sync_debug_mode("default")


def write_to_an_edge(x):
    x = x.clone()
    x[..., 0] = 0
    return x


def with_labels(loss):
    return lambda x: loss(x, torch.zeros_like(x[:, 0], dtype=torch.long))


LAYERS = {
    "ten blocks": lambda: nn.Sequential(
        *(
            layer
            for _ in range(10)
            for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(0.1))
        )
    ),
    "group and instance norm": lambda: nn.Sequential(
        nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    ),
    "layer norm": lambda: nn.LayerNorm([6, 11]),
    "Dropout2d": nn.Dropout2d,
    "noise": lambda: lambda x: x * torch.rand(2, 1, 1, 1) + torch.randn_like(x),
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 3, stride=2),
    "padding": lambda: nn.Sequential(nn.ReflectionPad2d(2), nn.CircularPad2d(1), nn.ZeroPad2d(1)),
    "pooling": lambda: nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(1)),
    "adaptive pooling": lambda: nn.Sequential(nn.AdaptiveMaxPool2d(5), nn.AdaptiveAvgPool2d(3)),
    "upsampling": lambda: nn.Sequential(
        nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=1.5, mode="bilinear")
    ),
    "head": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    "softmax": lambda: nn.Softmax(-1),
    "reductions": lambda: lambda x: x.var() + x.amax() + x.norm() + x.logsumexp(-1).mean(),
    "cross_entropy": lambda: with_labels(F.cross_entropy),
    "mse_loss": lambda: lambda x: F.mse_loss(x, x.detach().cos()),
    "a write to a view": lambda: write_to_an_edge,
}


@needs_accelerator
@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore::modestack.distributed.GatherWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_a_warm_step_never_waits_for_the_device(ms_mesh, name):
    layer = LAYERS[name]()
    if isinstance(layer, nn.Module):
        layer = randomized(layer)
    x = randn(2, 4, 6, 11).requires_grad_()
    layer(x).sum().backward()
    with no_host_sync():
        layer(x).sum().backward()
        with pytest.raises(RuntimeError, match="synchroniz"):
            x.sum().item()

    for mesh, dims in [(ms_mesh, -1), (grid(), (None, -1))]:
        for watch in (contextlib.nullcontext, no_host_sync):
            with watch():
                with on_mesh(mesh):
                    loss = layer(shard(x.detach(), dims).requires_grad_()).sum()
                loss.backward()


ON_CPU = {
    "sum": lambda x: x.cpu().sum(),
    "amax": lambda x: x.cpu().amax(-1),
    "halos": lambda x: F.avg_pool2d(x.cpu(), 3, 1),
    "another sharded dim": lambda x: x.cpu().cumsum(-1).transpose(2, 3) * 2,
    "there and back": lambda x: x.cpu().softmax(-1).to(DEVICE),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ON_CPU)
def test_a_sharded_tensor_can_move_to_the_cpu(ms_mesh, name):
    x = randn(2, 3, 6, 11).requires_grad_()
    expected = ON_CPU[name](x)
    (wanted,) = torch.autograd.grad(expected.square().sum(), x)
    for mesh, dims in [(ms_mesh, -1), (grid(), (-1, -1)), (grid(), (0, -1))]:
        with on_mesh(mesh):
            sharded = shard(x.detach(), dims).requires_grad_()
            actual = ON_CPU[name](sharded)
            assert actual.device == expected.device
            assert_close(actual.detach().cpu().numpy(), expected.detach().cpu().numpy())
            loss = actual.square().sum()
        loss.backward()
        assert_same(sharded.grad, wanted)


@pytest.mark.ranks(4)
def test_a_cpu_tensor_that_is_sharded_gets_its_gradient_on_the_cpu(ms_mesh):
    x = randn(3, 7).cpu().requires_grad_()
    with on_mesh(ms_mesh):
        sharded = shard(x, -1)
        loss = sharded.square().sum()
    loss.backward()
    assert sharded.device.type == DEVICE
    assert_close(x.grad, 2 * x.detach())


@needs_accelerator
@pytest.mark.ranks(4)
def test_a_cpu_mesh_works_on_a_group_that_has_no_cpu_backend(ms_mesh):
    """`init_device_mesh("cpu", ...)` makes such a mesh on a machine that has a GPU."""
    mesh = DeviceMesh.from_group(ms_mesh.get_group(), "cpu")
    with ms.device("cpu"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Softmax(-1)).double()
        reference, x = copy.deepcopy(model), randn(2, 3, 6, 14).cpu()
        reference(x).square().mean().backward()
        with on_mesh(mesh, check=True):
            loss = model(shard(x, -1)).square().mean()
        loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


@pytest.mark.ranks(4)
def test_the_first_exchange_on_a_group_may_leave_some_ranks_out(ms_mesh):
    # Of shards 8, 7, 8 and 7 wide, the first has all that its windows need.
    compare(grid(), nn.AvgPool2d(2), randn(1, 2, 4, 30), (-1, -1))
    # The last shard is empty.
    compare(mesh_of((4,), ("new",)), nn.AvgPool2d(3, 1, 1), randn(1, 2, 4, 6), -1)


@pytest.mark.ranks(5, timeout=120)
@pytest.mark.slow
def test_two_dims_of_a_mesh_that_leaves_out_a_rank_can_divide_one_dim(ms_mesh):
    override = ((BACKEND, None),) * 2
    mesh = DeviceMesh(DEVICE, [[1, 2], [3, 4]], backend_override=override)
    if dist.get_rank() > 0:
        x, weight = randn(1, 2, 4, 14).requires_grad_(), randn(2, 2, 3, 9)
        expected = F.conv2d(F.pad(x, (4, 4), "constant"), weight)
        expected.square().sum().backward()
        with on_mesh(mesh, strict=True):
            sharded = shard(x.detach(), (-1, -1)).requires_grad_()
            actual = F.conv2d(F.pad(sharded, (4, 4), "constant"), weight)
            loss = actual.square().sum()
        loss.backward()
        assert_same(actual, expected)
        assert_same(sharded.grad, x.grad)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "dtype", [torch.int16, torch.bool, torch.bfloat16, torch.complex64], ids=str
)
def test_every_dtype_can_travel(ms_mesh, dtype):
    x = (randn(3, 8) * 100).long().clamp(min=0).to(dtype)
    with on_mesh(ms_mesh):
        sharded = shard(x, -1)
        assert sharded.tolist() == x.tolist()
        assert sharded.sum(dtype=dtype).item() == pytest.approx(x.sum(dtype=dtype).item(), rel=0.02)
        padded = F.pad(sharded, (3, 1))
    start = 2 * dist.get_rank()
    assert_close(halo(sharded, -1, 1, 1), F.pad(x, (1, 1))[:, start : start + 4])
    assert_same(padded, F.pad(x, (3, 1)))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "dtype", [torch.uint64, torch.float8_e4m3fn, torch.float8_e8m0fnu], ids=str
)
def test_dtypes_that_no_backend_has_can_be_gathered(ms_mesh, dtype):
    x = (2 ** torch.arange(7.0)).to(dtype)
    with on_mesh(ms_mesh):
        assert shard(x, 0).tolist() == shard(x, 0).cpu().tolist() == x.tolist()


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore::modestack.distributed.GatherWarning")
def test_a_complex_product_along_the_sharded_dim(ms_mesh):
    x = randn(2, 8, dtype=torch.complex128)
    with on_mesh(ms_mesh):
        assert_same(shard(x, 1).prod(1), x.prod(1))


@pytest.mark.ranks(4)
def test_a_mesh_whose_ranks_do_not_ascend_warns_and_refuses_to_gather(ms_mesh):
    mesh, x = DeviceMesh(DEVICE, [3, 2, 1, 0]), randn(1, 1, 9)
    with pytest.warns(UserWarning, match="do not ascend"), on_mesh(mesh):
        sharded = shard(x, -1)
        total = F.max_pool1d(sharded, 3, 1).sum().item()
        with pytest.raises(ValueError, match="do not ascend"):
            sharded.tolist()
    assert total == pytest.approx(F.max_pool1d(x, 3, 1).sum().item())


@needs_accelerator
@pytest.mark.ranks(4)
def test_cpu_messages_keep_the_groups_timeout(ms_mesh):
    group = dist.new_group([0, 2, 3], datetime.timedelta(seconds=77), BACKEND)
    if dist.get_rank() != 1:
        cpu = torch.device("cpu")
        assert group_for(cpu, group)._get_backend(cpu).options._timeout.seconds == 77
