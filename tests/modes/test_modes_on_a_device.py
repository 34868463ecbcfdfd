"""The ready-made modes, and fingerprints, with each device as the default."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modestack as ms
from modestack.modes import CheckFinite, DefaultDtype, MetaInit, Record, Replace, SkipInit


@pytest.fixture(autouse=True)
def _on_the_device(ms_device):
    with ms.device(ms_device):
        yield


def test_default_dtype_leaves_each_result_on_the_device(ms_device):
    with DefaultDtype(torch.float16):
        counts = torch.arange(3)
        made = torch.ones(2), torch.tensor([0.5]), counts / 2, torch.where(counts > 1, 1.0, 0.0)
    assert {(t.dtype, t.device) for t in made} == {(torch.float16, ms_device)}
    assert made[2].tolist() == [0, 0.5, 1]


def test_meta_init_leaves_buffers_on_the_device(ms_device):
    with MetaInit():
        norm = nn.BatchNorm1d(2)
    assert (norm.weight.device.type, norm.running_var.device) == ("meta", ms_device)


def test_skip_init_draws_nothing_from_the_devices_generator(ms_device):
    torch.manual_seed(0)
    expected = torch.rand(3)
    torch.manual_seed(0)
    with SkipInit():
        layer = nn.TransformerEncoderLayer(8, 2)
        nn.init.trunc_normal_(layer.linear1.weight)
    assert torch.equal(torch.rand(3), expected)
    assert layer.linear1.weight.device == ms_device


def test_replace_reaches_a_checkpoints_recompute():
    x = torch.linspace(-1, 1, 4, requires_grad=True)
    with Replace({torch.sin: torch.cos}):
        y = ms.checkpoint(lambda t: t.sin() ** 2, x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, -2 * x.cos() * x.sin())


def test_check_finite_reads_the_devices_values():
    with CheckFinite():
        x = torch.empty(3).copy_(torch.arange(3.0))
        with pytest.raises(FloatingPointError, match=r"Tensor\.div made NaN"):
            x / x


def test_record_counts_the_calls_of_a_step_and_not_those_of_backward():
    x, weight = torch.ones(2, 3), torch.ones(4, 3, requires_grad=True)
    with Record() as record:
        F.linear(x, weight).sum().backward()
    assert {name: row.calls for name, row in record.rows.items()} == {
        "F.linear": 1,
        "Tensor.sum": 1,
        "Tensor.backward": 1,
    }


def test_a_fingerprint_tells_the_device_from_another():
    x = torch.ones(2)
    assert ms.fingerprint(x) == ms.fingerprint(x + 1) != ms.fingerprint(x.to("meta"))
    with ms.device("meta"):
        elsewhere = ms.fingerprint(x)
    assert elsewhere != ms.fingerprint(x)
