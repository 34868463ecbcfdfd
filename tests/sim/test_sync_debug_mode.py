"""Which calls count as a host sync. On a GPU the same tests check the lists against CUDA."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")


@contextmanager
def sync_debug_mode(device, mode):
    backend = torch.get_device_module(device)
    backend.set_sync_debug_mode(mode)
    try:
        yield backend
    finally:
        backend.set_sync_debug_mode("default")


@pytest.fixture
def t(device):
    x, host = torch.arange(4.0, device=device), torch.arange(4.0)
    return SimpleNamespace(x=x, mask=x >= 0, index=x.long(), host=host, device=device)


SYNCS = {
    "item": lambda t: t.x.sum().item(),
    "if": lambda t: bool(t.mask.any()),
    "tolist": lambda t: t.x.tolist(),
    "equal": lambda t: torch.equal(t.x, t.x + 1),
    "to the host": lambda t: t.x.cpu(),
    "to the device": lambda t: t.host.to(t.device),
    "copy_ to the host": lambda t: t.host.copy_(t.x),
    "copy_ to the device": lambda t: t.x.copy_(t.host),
    "tensor": lambda t: torch.tensor([1, 2], device=t.device),
    "new_tensor": lambda t: t.x.new_tensor(2.0),
    "nonzero": lambda t: t.x.nonzero(),
    "unique": lambda t: t.x.unique(),
    "masked_select": lambda t: t.x.masked_select(t.mask),
    "bincount": lambda t: t.index.bincount(),
    "mask": lambda t: t.x[t.mask],
    "write through a mask": lambda t: t.x.__setitem__(t.mask, t.x + 1),
    "add through a mask": lambda t: t.x.index_put_((t.mask,), t.x[0] + 1, accumulate=True),
    "cpu indices": lambda t: t.x[t.host.long()],
    "list of indices": lambda t: t.x[[0, 2]],
    "repeat_interleave": lambda t: t.x.repeat_interleave(t.index),
    "one_hot": lambda t: F.one_hot(t.index),
}
NO_SYNCS = {
    "arithmetic": lambda t: (t.x * 2).sum() + torch.tensor(1.0),
    "factories": lambda t: torch.full((2,), 3, device=t.device) + torch.rand(2, device=t.device),
    "copies on the device": lambda t: t.x.double().copy_(t.x),
    "non-blocking to the host": lambda t: t.x.to("cpu", non_blocking=True),
    "non-blocking to the device": lambda t: t.host.to(t.device, non_blocking=True),
    "non-blocking copy_": lambda t: t.x.copy_(t.host, non_blocking=True),
    "empty copy": lambda t: t.x[:0].cpu(),
    "the host's own": lambda t: t.host.nonzero().sum().item(),
    "indices": lambda t: t.x[t.index],
    "fill through a mask": lambda t: t.x.__setitem__(t.mask, 0),
    "repeat_interleave": lambda t: t.x.repeat_interleave(t.index, output_size=6),
    "one_hot": lambda t: F.one_hot(t.index, 4),
}


@pytest.mark.parametrize("call", SYNCS.values(), ids=SYNCS)
def test_a_sync_raises(call, t):
    with sync_debug_mode(t.device, "error"), pytest.raises(RuntimeError, match="synchronizing"):
        call(t)
    call(t)


@pytest.mark.parametrize("call", NO_SYNCS.values(), ids=NO_SYNCS)
def test_other_calls_do_not_warn(call, t):
    with sync_debug_mode(t.device, "warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(t)
    assert caught == []


def test_a_copy_warns_once_at_the_callers_line(t):
    with sync_debug_mode(t.device, "warn"), pytest.warns(UserWarning, match="synchr") as caught:
        assert t.x.cpu().tolist() == [0, 1, 2, 3]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_sync_on_the_device_thread_raises(t):
    loss = t.host.requires_grad_().to(t.device).sum()
    with sync_debug_mode(t.device, 2), pytest.raises(RuntimeError, match="synchronizing"):
        loss.backward()


def test_a_plain_training_step_makes_no_sync(device):
    layers = nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    x, labels = torch.randn(2, 2, 4, 4, device=device), torch.arange(2, device=device)
    before = model[0].weight.clone()
    with sync_debug_mode(device, "error"):
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    assert not torch.equal(model[0].weight, before)


def test_the_mode_is_read_as_a_number_and_a_wrong_one_changes_nothing(device):
    with sync_debug_mode(device, "warn") as backend:
        for wrong in ("loud", 3):
            with pytest.raises(RuntimeError, match="invalid value of debug_mode"):
                backend.set_sync_debug_mode(wrong)
        assert backend.get_sync_debug_mode() == 1
    assert backend.get_sync_debug_mode() == 0


@pytest.mark.ranks(2)
def test_a_backends_own_copies_do_not_count(ms_mesh):
    if ms_mesh.device_type == "cpu":
        pytest.skip("needs an accelerator")
    x = torch.ones(2, device=ms_mesh.device_type)
    gathered = x.new_empty(4)
    with sync_debug_mode(x.device, "error"):
        dist.all_reduce(x)
        dist.all_gather(list(gathered.chunk(2)), x)
    assert gathered.tolist() == [2] * 4
