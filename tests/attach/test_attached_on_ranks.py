"""An attached mode under DDP and FSDP2, against a hand-written model in one process."""

import itertools
from functools import partial

import pytest
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import modestack as ms
from helpers.attached_models import (
    EVERYWHERE,
    Names,
    Net,
    Times,
    by_hand,
    gradients,
    inputs,
    results,
)


def ddp(model, mesh):
    return DistributedDataParallel(model, process_group=mesh.get_group())


def fsdp2(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.parametrize(
    "wrap", [ddp, pytest.param(fsdp2, marks=pytest.mark.requires_capability("distributed.fsdp2"))]
)
def test_gradients_and_names_are_those_of_one_process(ms_mesh, wrap):
    device = ms_mesh.device_type
    for (where, names), attach_first, run in itertools.product(
        [("", EVERYWHERE), (None, EVERYWHERE), ("blocks.1", ["blocks.1"])],
        [False, True],
        [None, partial(checkpoint, use_reentrant=False)],
    ):
        model, noted = Net().to(device), Names()
        model.run = run
        wrapped = None if attach_first else wrap(model, ms_mesh)
        with ms.attach(model, Times(), where), ms.attach(model, noted, "blocks.1"):
            wrapped = wrapped or wrap(model, ms_mesh)
            output, *grads = gradients(model, wrapped(inputs(device)))
        grads = [grad.full_tensor() if wrap is fsdp2 else grad for grad in grads]
        assert_close([output, *grads], results(by_hand(*names), device))
        assert set(noted.seen) == {"blocks.1.fc"}
