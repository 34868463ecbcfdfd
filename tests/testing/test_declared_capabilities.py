"""Each capability that the present device claims is put to use."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from modestack.testing import Capability


def exercises(capability):
    return pytest.mark.requires_capability(capability)


def model_and_copy(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).to(device)
    return model, copy.deepcopy(model)


def assert_trains_alike(sharded, whole, device):
    batches = torch.arange(24.0, device=device).sin().view(2, 3, 4)
    for model, batch in ((sharded, batches[dist.get_rank()]), (whole, batches)):
        model(batch).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
    torch.testing.assert_close(sharded(batches), whole(batches))


@exercises(Capability.DISTRIBUTED_BACKEND)
@pytest.mark.ranks(2)
def test_collectives_work(ms_device):
    total = torch.full((2,), dist.get_rank() + 1.0, device=ms_device)
    dist.all_reduce(total)
    dist.barrier()
    assert total.tolist() == [3, 3]


@exercises(Capability.DISTRIBUTED_DTENSOR)
@pytest.mark.ranks(2)
def test_dtensor_works(ms_device, ms_mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    whole = torch.arange(12.0, device=ms_device).view(3, 4).requires_grad_()
    sharded = distribute_tensor(whole, ms_mesh, [Shard(1)])
    assert sharded.to_local().device == ms_device
    for matrix in (whole, sharded):
        (matrix @ matrix.T).square().sum().backward()
    torch.testing.assert_close(sharded.grad.full_tensor(), whole.grad)


@exercises(Capability.DISTRIBUTED_FSDP1)
@pytest.mark.ranks(2)
def test_fsdp1_works(ms_device):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model, whole = model_and_copy(ms_device)
    sharded = FullyShardedDataParallel(model, device_id=ms_device)
    assert sum(p.numel() for p in sharded.parameters()) == 22
    assert_trains_alike(sharded, whole, ms_device)


@exercises(Capability.DISTRIBUTED_FSDP2)
@pytest.mark.ranks(2)
def test_fsdp2_works(ms_device, ms_mesh):
    from torch.distributed.fsdp import fully_shard

    model, whole = model_and_copy(ms_device)
    fully_shard(model, mesh=ms_mesh)
    assert sum(p.to_local().numel() for p in model.parameters()) == 22
    assert_trains_alike(model, whole, ms_device)


@exercises(Capability.DISTRIBUTED_SHARDED_TENSOR)
@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_sharded_tensor_works(ms_device):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    places = [ms_device.type + ("" if ms_device.index is None else f":{i}") for i in range(2)]
    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{i}/{d}" for i, d in enumerate(places)])
    sharded = sharded_tensor.ones(spec, 4, 1)
    sharded.local_tensor().mul_(dist.get_rank() + 1)
    whole = torch.empty(4, 1, device=ms_device) if dist.get_rank() == 0 else None
    sharded.gather(0, whole)
    assert whole is None or whole.flatten().tolist() == [1, 1, 2, 2]


@exercises(Capability.SAFETENSORS)
def test_safetensors_works(ms_device, tmp_path):
    from safetensors.torch import load_file, save_file

    save_file({"x": torch.arange(3.0, device=ms_device)}, tmp_path / "x")
    assert load_file(tmp_path / "x")["x"].to(ms_device).tolist() == [0, 1, 2]


@exercises(Capability.STREAM)
def test_streams_work(ms_device):
    stream = torch.Stream(ms_device)
    assert stream != torch.accelerator.current_stream()
    with stream:
        assert stream == torch.accelerator.current_stream()
        doubled = torch.ones(2, device=ms_device) * 2
    stream.synchronize()
    assert doubled.tolist() == [2, 2]


@exercises(Capability.NON_BLOCKING_COPY)
def test_non_blocking_copies_work(ms_device):
    there = torch.arange(3.0).to(ms_device, non_blocking=True, copy=True)
    back = there.to("cpu", non_blocking=True, copy=True)
    torch.get_device_module(ms_device).synchronize()
    assert back.tolist() == [0, 1, 2]


@exercises(Capability.PINNED_MEMORY)
def test_pinned_memory_works(ms_device):
    pinned = torch.ones(2, pin_memory=True)
    assert pinned.is_pinned()
    assert pinned.to(ms_device).tolist() == [1, 1]


def test_every_capability_is_exercised_here():
    marks = [mark for test in globals().values() for mark in vars_of(test).get("pytestmark", [])]
    exercised = {mark.args[0] for mark in marks if mark.name == "requires_capability"}
    assert exercised | {Capability.DISTRIBUTED_FSDP} == set(Capability)


def vars_of(value):
    return getattr(value, "__dict__", {})
