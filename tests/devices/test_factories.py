import re

import numpy as np
import pytest
import torch

import modestack as ms
from helpers.sample_modes import Idle
from modestack._devices.factories import RULES

INDEX = torch.tensor([0, 1]), torch.tensor([0])
VALUES = torch.ones(1)
BLOCKS = torch.ones(1, 1, 1)
WINDOWS = [f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")]
# `torch.range` has a rule too, but torch does not show its calls to modes.
CALLS = {
    **dict.fromkeys(["arange", "empty", "eye", "ones", "rand", "randn", "randperm", "zeros"], (3,)),
    **dict.fromkeys([*WINDOWS, "fft_fftfreq", "fft_rfftfreq", "scalar_tensor"], (3,)),
    **dict.fromkeys(["tensor", "as_tensor", "asarray"], ([1.0],)),
    **dict.fromkeys(["linspace", "logspace"], (0, 1, 3)),
    **dict.fromkeys(["tril_indices", "triu_indices"], (2, 2)),
    **dict.fromkeys(["sparse_csr_tensor", "sparse_csc_tensor"], (*INDEX, VALUES, (1, 1))),
    **dict.fromkeys(["sparse_bsr_tensor", "sparse_bsc_tensor"], (*INDEX, BLOCKS, (1, 1))),
    "sparse_coo_tensor": ([[0]], [1.0], (1,)),
    "empty_permuted": ((2, 3), (1, 0)),
    "empty_strided": ((2,), (1,)),
    "full": ((2,), 1.0),
    "normal": (0.0, 1.0, (2,)),
    "randint": (3, (2,)),
}
NO_DEFAULT = {
    "from_file": "it maps a file into the host's memory",
    "Generator": "it makes no tensor, and reaches no mode",
}


def public(name):
    namespace, _, rest = name.partition("_")
    return getattr(torch.fft, rest) if namespace == "fft" else getattr(torch, name, None)


@pytest.fixture(params=["default", "scope", "under a mode", "torch's scope, installed"])
def on_meta(request):
    if request.param == "default":
        ms.set_default_device("meta")
        yield
    elif request.param == "torch's scope, installed":
        request.getfixturevalue("installed")
        with torch.device("meta"):
            yield
    else:
        with ms.device("meta"), ms.use(*[Idle()] * (request.param == "under a mode")):
            yield


def test_every_factory_in_torchs_schemas_has_a_rule():
    factories = {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and any(a.name == "device" for a in schema.arguments)
        and not any(a.name == "self" for a in schema.arguments)
    }
    reachable = {name for name in factories if not name.startswith("_") and public(name)}
    assert len(reachable) > 30
    assert {name for name in reachable if public(name) not in RULES} == set(NO_DEFAULT)
    assert torch.utils._device._device_constructors() <= RULES.keys()


@pytest.mark.filterwarnings("ignore")
def test_factories_get_the_default_unless_told_otherwise(on_meta):
    for name, args in CALLS.items():
        assert public(name)(*args).is_meta, name
        assert public(name)(*args, device=None).is_meta, name
        assert public(name)(*args, device="cpu").is_cpu, name
    assert torch.normal(mean=0.0, std=1.0, size=(2,)).is_meta
    assert torch.signal.windows.hann(4).is_meta


def test_calls_with_a_tensor_follow_it(on_meta):
    assert torch.normal(VALUES, 1.0).is_cpu
    assert torch.normal(0.0, VALUES).is_cpu
    assert torch.zeros_like(VALUES).is_cpu
    assert VALUES.new_zeros(2).is_cpu
    assert torch.from_numpy(np.ones(1)).is_cpu


def test_as_tensor_still_moves_a_tensor_as_in_torch(on_meta):
    assert torch.as_tensor(VALUES).is_meta


def test_a_call_that_says_where_its_result_lives_wins(on_meta):
    out = torch.empty(3, device="cpu")
    assert torch.arange(3.0, out=out) is out
    assert out.tolist() == [0, 1, 2]
    assert torch.normal(0.0, 1.0, (3,), out=out) is out
    assert torch.asarray(VALUES, copy=False).data_ptr() == VALUES.data_ptr()


def test_a_meta_tensor_stays_on_meta_because_it_cannot_move():
    ms.set_default_device("cpu")
    assert torch.as_tensor(torch.ones(1, device="meta")).is_meta


@pytest.mark.skipif(torch.xpu.is_available(), reason="needs a device that is absent")
def test_a_failing_factory_says_where_the_default_was_set():
    ms.set_default_device("xpu")
    with pytest.raises((AssertionError, RuntimeError)) as caught:
        torch.ones(1)
    (note,) = caught.value.__notes__
    assert re.search(r"'xpu', set at .*test_factories.py:\d+", note)
    with pytest.raises(RuntimeError) as caught:
        torch.ones(-1, device="cpu")
    assert not hasattr(caught.value, "__notes__")
