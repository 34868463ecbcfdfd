"""`Trace`, `Patch`, `CheckFinite` and `materialize` on DTensors, against one process."""

import pickle

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import modestack as ms
from helpers.addressed import ADDRESSES, Net, inputs, no_syncs
from helpers.one_process import whole
from helpers.ranks import DEVICE
from modestack.distributed import on_mesh, shard
from modestack.modes import CheckFinite, MetaInit, Patch, Trace, materialize

pytestmark = pytest.mark.ranks(2)


def test_trace_and_patch_on_shards(ms_mesh):
    def run(x, factor=2):
        net, trace = Net().to(DEVICE), Trace(keep="*:softmax[0]")
        with Patch({"blocks.1:relu[0]": lambda result: result * factor}), trace:
            loss = net(x)
        loss.backward()
        return trace, [whole(t) for t in (trace["blocks.1:softmax[0]"], net.blocks[0].fc.bias.grad)]

    x = inputs(DEVICE)
    alone, expected = run(x)
    with on_mesh(ms_mesh):
        trace, actual = run(shard(x, 0))
        again, changed = run(shard(x, 0))[0], run(shard(x, 0), factor=3)[0]
        with no_syncs(x.device), Trace():
            shard(x, 0).sin()
    assert_close(actual, expected)
    assert list(trace) == ADDRESSES
    assert trace.first_difference(pickle.loads(pickle.dumps(again))) is None
    assert trace.first_difference(changed).address == "blocks.1:relu[0]"
    with pytest.warns(UserWarning, match="different shards"):
        assert trace.first_difference(alone) is None


def test_a_nan_in_one_shard_raises_on_every_rank(ms_mesh):
    x = torch.tensor([0.0, 1, 2, 3], device=DEVICE)
    with on_mesh(ms_mesh), CheckFinite():
        with pytest.raises(FloatingPointError, match=r"Tensor\.log made NaN"):
            (shard(x, 0) - 1).log()
        with pytest.raises(FloatingPointError, match=r"backward of Tensor\.sqrt"):
            shard(x, 0).requires_grad_().pow(2).sqrt().sum().backward()
        loss = Net().to(DEVICE)(shard(inputs(DEVICE), 0))
        loss.backward()
    assert_close(whole(loss), Net().to(DEVICE)(inputs(DEVICE)))


def test_ranks_agree_on_a_nan_in_shards_that_were_moved_to_the_cpu(ms_mesh):
    x = torch.tensor([0.0, 1, 2, 3], device=DEVICE)
    with on_mesh(ms_mesh), CheckFinite():
        moved = shard(x, 0).cpu()
        assert moved.sum().item() == 6
        with pytest.raises(FloatingPointError, match=r"Tensor\.log made NaN"):
            (moved - 1).log()


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_data_parallel_training_is_as_without_them(ms_mesh, wrapper):
    def train(*modes):
        net = Net().to(DEVICE)
        if wrapper == "DDP":
            net = DistributedDataParallel(net, process_group=ms_mesh.get_group())
        else:
            for module in (*net.blocks, net):
                fully_shard(module, mesh=ms_mesh)
        optimizer = torch.optim.AdamW(net.parameters())
        with ms.use(*modes):
            for _ in range(2):
                net(inputs(DEVICE) * (1 + ms_mesh.get_rank())).backward()
                optimizer.step()
        return [whole(parameter) for parameter in net.parameters()]

    assert_close(train(CheckFinite(), Trace(keep="*")), train())


@pytest.mark.requires_capability("distributed.fsdp2")
@pytest.mark.parametrize("state", ["whole", "sharded"])
def test_a_sharded_model_is_materialized(ms_mesh, state):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))

    saved, x = build().to(DEVICE), inputs(DEVICE)
    with MetaInit():
        model = build()
    fully_shard(model, mesh=ms_mesh)
    source = build() if state == "whole" else fully_shard(build().to(DEVICE), mesh=ms_mesh)
    assert materialize(model, source.state_dict(), device=DEVICE) == []
    for each in (model, saved):
        each(x).sin().sum().backward()
    assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in saved.parameters()])
