"""Other people's scopes and transforms, inside ours and around them, installed or not.

Each test checks that both sides did their work. The plugin's leak check sees to the stack.
"""

import contextlib
import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import modestack as ms
from modestack.modes import CheckFinite, DefaultDtype, MetaInit, Record, SkipInit

pytestmark = pytest.mark.usefixtures("either")


class Double(ms.Mode):
    descend = True

    @ms.handles(F.linear)
    def double(self, call):
        return call.proceed() * 2


@contextlib.contextmanager
def ours(device="cpu", *more):
    with ms.device(device), Double(), Record(), CheckFinite(), ms.use(*more):
        layers = ms.stack()
        yield
        assert ms.stack() == layers


@pytest.fixture(params=["theirs inside", "theirs around"])
def both(request):
    @contextlib.contextmanager
    def nested(theirs, ours):
        outer, inner = (ours, theirs) if request.param == "theirs inside" else (theirs, ours)
        with outer, inner:
            yield

    nested.theirs_inside = request.param == "theirs inside"
    return nested


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()


def doubled(model, x):
    """What `Double` makes of a network, in plain torch."""
    with ms.suspend_all():
        return model[2](model[1](model[0](x) * 2)) * 2


@pytest.mark.slow
@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize(
    ("precision", "dtype"), [("32-true", torch.float32), ("64-true", torch.float64)]
)
def test_fabrics_init_module(both, empty, precision, dtype):
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", precision=precision)

    @contextlib.contextmanager
    def init_module():  # Fabric's takes effect when it is made, not when it is entered
        with fabric.init_module(empty_init=empty):
            yield

    state = torch.get_rng_state()
    with both(init_module(), ours("meta")):
        weight = nn.Linear(2, 2).weight
        result = F.linear(torch.ones(1, device="cpu"), torch.ones(1, 1, device="cpu"))
    assert weight.device.type == ("cpu" if both.theirs_inside else "meta")
    assert (weight.dtype, result.item()) == (dtype, 2)
    assert torch.equal(torch.get_rng_state(), state) == (empty or weight.is_meta)


@pytest.mark.slow
@pytest.mark.parametrize("include_buffers", [False, True])
def test_accelerates_init_empty_weights(both, include_buffers):
    from accelerate import init_empty_weights

    with both(init_empty_weights(include_buffers), ours("cpu", DefaultDtype(torch.float64))):
        model = network()
    # With buffers it is a device scope, and the innermost of those wins.
    assert model[0].weight.is_meta == (both.theirs_inside or not include_buffers)
    assert model[1].running_mean.is_meta == (both.theirs_inside and include_buffers)
    assert model[0].weight.dtype == torch.float64


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_safetensors(both, device, tmp_path):
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    saved, path = network().state_dict(), tmp_path / "model.safetensors"
    with ours(device):
        save_file(saved, path)
    with both(opened := safe_open(path, "pt"), ours()):
        torch.testing.assert_close(opened.get_slice("0.weight")[1:3], saved["0.weight"][1:3])
    with ours():
        with MetaInit():
            model = network()
        model.load_state_dict(load_file(path), assign=True)
    torch.testing.assert_close(model.state_dict(), saved)


@pytest.mark.parametrize("inside", [False, True], ids=["ours around", "ours inside"])
def test_torch_func(inside):
    model, x = network(), torch.randn(5, 1, 3)
    parameters = dict(model.named_parameters())

    def loss(parameters, x):
        with ours() if inside else contextlib.nullcontext():
            return (torch.func.functional_call(model, parameters, x) * torch.full((2,), 3.0)).sum()

    with contextlib.nullcontext() if inside else ours():
        per_sample = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, x)
    for index, sample in enumerate(x):
        expected = torch.autograd.grad(doubled(model, sample).sum() * 3, list(parameters.values()))
        torch.testing.assert_close([g[index] for g in per_sample.values()], expected)


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_fake_tensor_mode(both, device):
    with both(fake := FakeTensorMode(), ours(device, DefaultDtype(torch.float16), SkipInit())):
        result = nn.Linear(3, 2).requires_grad_(False)(torch.ones(5, 3))
        assert ms.find(Record).rows["F.linear"].shapes == {"(5, 3) (2, 3) (2,)": 1}
    assert fake.is_our_fake(result)
    assert (result.device, result.dtype) == (torch.device(device), torch.float16)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flop_counter_mode(both, device):
    def step():
        network()(torch.ones(5, 3)).sum().backward()

    with FlopCounterMode(display=False) as plain:
        step()
    with both(counter := FlopCounterMode(display=False), ours(device)):
        step()
    assert counter.get_flop_counts() == plain.get_flop_counts()
    assert counter.get_total_flops() > 0


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.* is (deprecated|not supported)")
class TestTorchScript:
    def test_a_script_made_inside_our_scopes_is_the_plain_model(self):
        model, x = network(), torch.randn(5, 3)
        saved = io.BytesIO()
        with ours():
            scripted = torch.jit.script(model)
            torch.jit.save(scripted, saved)
            loaded = torch.jit.load(io.BytesIO(saved.getvalue()))
        torch.testing.assert_close([scripted(x), loaded(x)], [model(x)] * 2)

    def test_a_transformer_scripts_and_runs_inside_our_scopes(self):
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
        x = torch.randn(1, 3, 4)
        with ms.device("cpu"), Record(), CheckFinite():
            result = torch.jit.script(layer)(x)
        torch.testing.assert_close(result, layer(x))

    @pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
    @pytest.mark.parametrize("inside", [False, True], ids=["ours around", "ours inside"])
    def test_a_trace_keeps_what_the_modes_did(self, inside):
        model, x = network().requires_grad_(False), torch.randn(5, 3)
        with contextlib.nullcontext() if inside else ours():
            traced = torch.jit.trace(ours()(lambda x: model(x)) if inside else model, x)
        torch.testing.assert_close(traced(x + 1), doubled(model, x + 1))


def through_torch_save(model):
    saved = io.BytesIO()
    torch.save(model, saved)
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copying_a_model(duplicate, device):
    with ours():
        model = network()
        model.append(nn.TransformerEncoderLayer(2, 1, 2).eval())
    with ours(device, DefaultDtype(torch.float64)):
        inside = duplicate(model)
    x = torch.randn(5, 3)
    for twin in (inside, duplicate(model)):
        torch.testing.assert_close(twin.state_dict(), model.state_dict())
        assert torch.equal(twin(x), model(x))


def test_a_model_that_keeps_a_scope_of_ours_can_be_copied():
    model = network()
    model.scopes = ms.device("meta"), DefaultDtype(torch.float64), MetaInit(), Record()
    with ms.use(*model.scopes):
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for twin in twins:
        with ms.use(*twin.scopes):
            made = torch.ones(1)
        assert (made.device.type, made.dtype) == ("meta", torch.float64)


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.requires_capability("distributed.fsdp2")
@pytest.mark.parametrize("meta", [lambda: ms.device("meta"), MetaInit], ids=["device", "MetaInit"])
@pytest.mark.parametrize("inside", [False, True], ids=["sharded outside", "sharded inside"])
def test_fsdp2_from_meta(ms_mesh, meta, inside):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor

    torch.manual_seed(0)
    device = ms_mesh.device_type
    saved, x = network().to(device), torch.randn(5, 3, device=device)

    def shard():
        for part in (model[0], model):
            fully_shard(part, mesh=ms_mesh)

    with meta():
        model = network()
        if inside:
            shard()
    with ours(device):
        if not inside:
            shard()
        model.to_empty(device=device)
        state = saved.state_dict()
        for name, parameter in model.named_parameters():
            state[name] = distribute_tensor(state[name], ms_mesh, parameter.placements)
        model.load_state_dict(state)
        model(x).square().sum().backward()
    doubled(saved, x).square().sum().backward()
    torch.testing.assert_close(
        [p.grad.full_tensor() for p in model.parameters()], [p.grad for p in saved.parameters()]
    )
