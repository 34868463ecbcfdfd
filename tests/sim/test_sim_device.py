"""The simulated accelerator gives the cpu's values and keeps CUDA's rules."""

import copy
import gc
import io
import multiprocessing
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import modestack as ms

pytestmark = pytest.mark.skipif(not hasattr(torch, "sim"), reason="needs --modestack-device=sim")
either_index = pytest.mark.parametrize("device", [0, 1], indirect=True)


@pytest.fixture
def device(request):
    return torch.device("sim", request.param)


def test_sim_is_the_accelerator(ms_device):
    assert torch.accelerator.current_accelerator().type == ms_device.type == "sim"
    assert torch.accelerator.device_count() == 2
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="sim:2")


@either_index
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T @ x + 1,
        lambda x: x.long() % 2.5,
        lambda x: x.long() & 1,
        lambda x: x[x > 2],
        lambda x: x[torch.tensor([1, 0])],
        lambda x: x * torch.tensor(2.0),
        lambda x: x.sort(descending=True).indices,
        lambda x: x.clone().resize_(3, 3)[:2],
        lambda x: torch.add(x, x, out=x.new_empty(0)),
        lambda x: torch.fft.fft(x).conj() @ torch.fft.fft(x).mH,
        lambda x: F.conv1d(x[None], x[None]),
        lambda x: torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x),
        torch.inference_mode()(lambda x: x.view(-1) * 2),
        copy.deepcopy,
    ],
)
def test_values_are_the_cpus(function, device):
    x = torch.arange(6.0).view(2, 3)
    result = function(x.to(device))
    assert result.device == device
    torch.testing.assert_close(result.cpu(), function(x))


@either_index
def test_views_share_memory_even_through_a_checkpoint(device):
    base = torch.zeros(2, 3, device=device)
    file = io.BytesIO()
    torch.save([base, base[:, 1]], file)
    file.seek(0)
    base, column = torch.load(file)
    column += 1
    assert (base.device, base.tolist()) == (device, [[0, 1, 0], [0, 1, 0]])


@either_index
@pytest.mark.parametrize(
    "make_model",
    [
        lambda: nn.Sequential(nn.Conv1d(4, 2, 3), nn.BatchNorm1d(2), nn.SiLU(), nn.MaxPool1d(2)),
        lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0),
        lambda: nn.LSTM(6, 3, bidirectional=True),
        lambda: nn.GRU(6, 3, bias=False),
    ],
)
def test_training_matches_the_cpu(make_model, device):
    def train(model, batch):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch)[0].sin().sum().backward()
            optimizer.step()
        return model.state_dict()

    torch.manual_seed(0)
    model, batch = make_model().double(), torch.randn(3, 4, 6, dtype=torch.double)
    on_sim = train(copy.deepcopy(model).to(device), batch.to(device))
    torch.testing.assert_close(on_sim, train(model, batch), check_device=False)


def test_backward_on_index_1_works_from_any_thread():
    x = torch.ones(1, device="sim:1", requires_grad=True)
    thread = threading.Thread(target=(x * 3).backward)
    thread.start()
    thread.join()
    assert x.grad.item() == 3


def test_an_error_in_a_backward_hook_reaches_the_caller():
    for _ in range(50):  # enough for Python to optimise the code that handles it
        x = torch.ones(1, device="sim", requires_grad=True)
        x.register_hook(lambda grad: {}["missing"])
        with pytest.raises(KeyError, match="missing"):
            (x * 2).backward()


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2) + x.sum(),
        lambda x: torch.tensor(1.0).add_(x.sum()),
        lambda x: x + x.to("sim:1"),
        lambda x: x + x.sum().to("sim:1"),
        lambda x: torch.cat([x, torch.ones(2)]),
        lambda x: F.linear(x, torch.ones(2, 2)),
        lambda x: x.gather(0, torch.tensor([0])),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.neg(x, out=torch.ones(2)),
    ],
)
def test_devices_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, device="sim"))


@pytest.mark.parametrize(
    "draw",
    [
        lambda **given: torch.randn(2, device="sim", **given),
        lambda **given: torch.randperm(2, device="sim", **given),
        lambda **given: torch.ones(2, device="sim").uniform_(**given),
        lambda **given: torch.ones(2, device="sim").multinomial(1, **given),
        lambda **given: torch.poisson(torch.ones(2, device="sim"), **given),
    ],
)
def test_a_cpu_generator_is_refused(draw):
    with pytest.raises(RuntimeError, match="Expected a 'sim' device type for generator"):
        draw(generator=torch.Generator())
    assert draw(generator=torch.sim.default_generators[0]).device.type == "sim"


def test_each_index_has_random_state_of_its_own():
    torch.manual_seed(3)
    draws = [torch.rand(4, device=where).tolist() for where in ("sim:0", "sim:1", "cpu")]
    assert draws[0] == draws[1] == draws[2]
    ones = torch.ones(64, device="sim")
    with torch.random.fork_rng(devices=[0], device_type="sim"):
        mask = F.dropout(ones)
    assert torch.equal(F.dropout(ones), mask)
    assert not torch.equal(F.dropout(ones), mask)


@either_index
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_replays_the_dropout_mask(use_reentrant, device):
    x = torch.ones(64, device=device, requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_only_host_memory_can_be_pinned():
    assert torch.ones(1).pin_memory().is_pinned()
    assert not torch.ones(1).is_pinned()
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        torch.ones(1, device="sim").pin_memory()
    with pytest.raises(RuntimeError, match="dense CPU tensors can be pinned"):
        torch.ones(1, device="sim", pin_memory=True)


def test_a_forked_child_cannot_use_it():
    inherited = torch.ones(1, device="sim")

    def child():
        for use in (lambda: torch.ones(1, device="sim"), inherited.cpu, inherited.neg):
            with pytest.raises(RuntimeError, match="in forked subprocess"):
                use()
        torch.manual_seed(0)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_tensor_sent_to_a_forked_worker_ends_it_and_hangs_nothing():
    indices = torch.arange(2, device="sim")
    loader = torch.utils.data.DataLoader(
        range(2), sampler=indices, num_workers=1, timeout=60, multiprocessing_context="fork"
    )
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)


def test_memory_goes_with_the_last_view():
    gc.disable()
    try:
        tensor = torch.ones(4, device="sim") * 2
        memory, view = weakref.ref(tensor.untyped_storage().host), tensor[1:]
        del tensor
        assert view.tolist() == [2, 2, 2]
        del view
        assert memory() is None
    finally:
        gc.enable()


def test_a_device_without_an_index_follows_the_current_one():
    with torch.accelerator.device_index(1):
        made = [torch.ones(1, device="sim"), torch.tensor([1], device="sim")]
        made += [torch.ones(1).to("sim"), torch.ones(1, device="sim:0").to("sim")]
    assert {tensor.device for tensor in made} == {torch.device("sim:1")}
    assert torch.ones(1).to("sim").device == torch.device("sim:0")


def test_modes_do_not_see_inside_a_kernel():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    seen, x = [], torch.ones(2, device="sim")
    with Functions(), Operators():
        x.neg()
    assert seen == [torch.Tensor.neg, torch.ops.aten.neg.default]


def test_compiled_code_runs_across_a_graph_break():
    def function(x):
        return x.sin() * x.sum().item()

    x = torch.arange(3.0)
    compiled = torch.compile(function, backend="aot_eager")
    torch.testing.assert_close(compiled(x.to("sim")).cpu(), function(x))


@pytest.mark.ranks(2)
def test_random_dtensors_differ_by_shard_and_agree_by_replica(ms_mesh):
    from torch.distributed.tensor import Replicate, Shard, rand

    torch.manual_seed(0)
    assert ms_mesh.device_type == "sim"
    shards = [rand(8, device_mesh=ms_mesh, placements=[Shard(0)]).full_tensor() for _ in range(2)]
    assert len(set(torch.cat(shards).tolist())) == 16
    mine = rand(8, device_mesh=ms_mesh, placements=[Replicate()]).to_local()
    theirs = mine.clone()
    dist.broadcast(theirs, 0)
    assert torch.equal(mine, theirs)


@pytest.mark.slow
def test_operator_samples_give_the_cpus_values():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.utils._pytree import tree_map_only

    def run(op, sample, device):
        values = (sample.input, sample.args, sample.kwargs)
        first, args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), values)
        torch.manual_seed(0)
        return op(first, *args, **({**kwargs, "device": device} if "device" in kwargs else kwargs))

    # No defined values; not dense; wants a cpu argument; CUDA only; reads outside its input.
    left_out = ("empty", "resize", "sparse", "tensor_split", "jiterator", "partial_views")
    ops = [op for op in op_db if not any(word in op.full_name for word in left_out)]
    for op in (op for op in ops if torch.float32 in op.dtypes):
        for sample in list(op.sample_inputs("cpu", torch.float32))[:3]:
            torch.testing.assert_close(
                run(op, sample, "sim:1"),
                run(op, sample, "cpu"),
                check_device=False,
                equal_nan=True,
                atol=1e-3,
                rtol=1e-3,
                msg=op.name,
            )


@either_index
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.new(2),
        lambda x: x.new([1.0]),
        lambda x: x.new(x.untyped_storage()),
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.distributions.Exponential(x).sample(),
    ],
)
def test_a_tensor_makes_new_ones_on_its_own_index(make, device):
    x = torch.ones(2, device=device)
    with torch.accelerator.device_index(1 - device.index):
        assert make(x).device == device
        assert torch.accelerator.current_device_index() != device.index


def test_new_tensor_still_compiles_and_reaches_a_mode_once():
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2, device="sim:1")
    with Watch():
        x.new_tensor([1.0])
    assert seen == [torch.Tensor.new_tensor] == [torch._C.TensorBase.new_tensor]

    class Double(ms.Mode):
        @ms.handles(torch.Tensor.new_tensor, torch.Tensor.new)
        def double(self, call):
            return call.proceed() * 2

    def add(x):
        return x + x.new_tensor([1.0])

    with Double():
        assert add(x).tolist() == [3, 3]
    compiled = torch.compile(add, fullgraph=True, backend="eager")
    assert compiled(x.cpu()).tolist() == compiled(x.to("sim:0")).tolist() == [2, 2]
    with Double():
        assert compiled(x.cpu()).tolist() == [3, 3]


def test_histc_counts_integers():
    counts = torch.tensor([0, 2, 2, 3], dtype=torch.int32, device="sim").histc(4, 0, 3)
    assert counts.dtype == torch.int32 and counts.tolist() == [1, 0, 2, 1]
