import copy
import gc
import math
import pickle
import re
import subprocess
import sys
import tracemalloc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint as checkpoints
from torch.utils.flop_counter import FlopCounterMode

import modestack as ms
from helpers.addressed import ADDRESSES, Net, inputs, no_syncs
from modestack.modes import Trace, _trace


def traced(function, *args, keep=()):
    with Trace(keep) as trace:
        function(*args)
    return trace


def holding(tensor):
    return traced(torch.clone, tensor)


def test_it_lists_each_call_with_its_shape_dtype_range_and_line(ms_device):
    net, x = Net().to(ms_device), inputs(ms_device)
    with no_syncs(ms_device), Trace() as trace:
        result = net(x)
    assert torch.equal(result, net(x))
    assert list(trace) == ADDRESSES
    header, first, *others = (re.split(r"\s\s+", line) for line in str(trace).splitlines())
    assert header == ["address", "shape", "dtype", "min", "max", "site"]
    expected = net.blocks[0].fc(x)
    ends = [f"{end.item():.5g}" for end in expected.aminmax()]
    assert first[:5] == ["blocks.0.fc:linear[0]", "(3, 4)", "float32", *ends]
    assert re.search(r"addressed\.py:\d+$", first[5])
    assert trace._repr_html_().count("<tr>") == len(others) + 2 == len(ADDRESSES) + 1


def test_it_keeps_what_hooks_would_see_at_each_run(ms_device):
    net, seen = Net().to(ms_device), []
    net.blocks[1].register_forward_hook(lambda module, args, result: seen.append(result.clone()))
    xs = [inputs(ms_device) * scale for scale in (1, 2, 3)]
    with no_syncs(ms_device), Trace(keep=["*.1:add[1]", ":sum*"]) as trace:
        for x in xs:
            net(x)
    torch.testing.assert_close(trace.history("blocks.1:add[1]"), seen, rtol=0, atol=0)
    assert torch.equal(trace["blocks.1:add[1]"], seen[-1])
    assert not trace[":sum[0]"].requires_grad
    with pytest.raises(KeyError, match="was not kept"):
        trace["blocks.0:add[1]"]
    with pytest.raises(KeyError, match=r"never came up.*'blocks\.1:add\[1\]'"):
        trace["block.1:add[1]"]


def test_later_writes_do_not_reach_a_kept_result():
    with Trace(keep="*") as trace:
        x = torch.ones(3)
        x += 1
        x[0] = 7
        x.view(3, 1).mul_(2)
        x.topk(2)
    assert trace["<outside>:ones[0]"].tolist() == [1, 1, 1]
    assert trace["<outside>:add[0]"].tolist() == [2, 2, 2]
    assert trace["<outside>:setitem[0]"].tolist() == [7, 2, 2]
    assert trace["<outside>:topk[0]"].values.tolist() == [14, 4]
    highest = [line.split()[-2] for line in str(trace).splitlines()[1:7]]
    assert highest == ["1", "2", "7", "7", "14", "14"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["block", "attached"])
def test_a_checkpoint_changes_nothing_that_is_listed(ms_device, either, how, reentrant):
    plain, x = Net().to(ms_device), inputs(ms_device).requires_grad_()
    checkpointed = Net(partial(checkpoints.checkpoint, use_reentrant=reentrant)).to(ms_device)
    traces = Trace(keep="*"), Trace(keep="*")
    for net, trace in zip((plain, checkpointed), traces, strict=True):
        with trace if how == "block" else ms.attach(net, trace):
            net(x).backward()
    assert traces[0].first_difference(traces[1], rtol=0, atol=0) is None
    assert len(traces[1].history("blocks.0:softmax[0]")) == 1


def test_an_attached_trace_lists_the_chosen_modules_under_the_models_names():
    net, trace = Net(), Trace()
    with ms.attach(net, trace, where="blocks.1"):
        net(inputs())
        assert list(copy.deepcopy(net)(inputs()).shape) == []
    assert list(trace) == [address for address in ADDRESSES if address.startswith("blocks.1")]


def test_dispatch_modes_see_none_of_its_work():
    def saving_all(function, x):
        def policy(*args, **kwargs):
            return checkpoints.CheckpointPolicy.MUST_SAVE

        contexts = partial(checkpoints.create_selective_checkpoint_contexts, policy)
        return checkpoints.checkpoint(function, x, use_reentrant=False, context_fn=contexts)

    def step():
        x = torch.linspace(0, 1, 5000, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            saving_all(lambda x: x.clone().sin().sin(), x).sum().backward()
        return x.grad, counter.get_total_flops()

    with Trace(keep="*"):
        actual = step()
    torch.testing.assert_close(actual, step())


def test_the_first_call_that_differs_is_found(ms_device):
    net, other, x = Net().to(ms_device), Net().to(ms_device), inputs(ms_device)
    assert traced(net, x).first_difference(traced(other, x), rtol=0, atol=0) is None
    with torch.no_grad():
        other.blocks[1].fc.bias[2] += 1e-3
    found = traced(net, x).first_difference(traced(other, x))
    assert (found.address, found.run) == ("blocks.1.fc:linear[0]", 0)
    assert str(found).startswith(f"{found.address}, at {found.site}: the values differ")
    assert traced(net, x).first_difference(traced(other, x), atol=1e-2) is None
    later = traced(lambda: (net(x), net(x))).first_difference(traced(lambda: (net(x), other(x))))
    assert (later.address, later.run) == ("blocks.1.fc:linear[0]", 1)


CHANGES = {
    "one value": lambda x: x.view(-1)[-1:].add_(0.1),
    "a sign": lambda x: x[0].neg_(),
    "two rows": lambda x: x.copy_(x.flip(0)),
    "two values": lambda x: x[:2, 0].copy_(x[:2, 0].flip(0)),
    "a NaN": lambda x: x[1, 1].fill_(math.nan),
    "a scale": lambda x: x.mul_(1.001),
}


@pytest.mark.parametrize("shape", [(2, 3), (64, 64), (129, 200)])
@pytest.mark.parametrize("masked", [False, True])
def test_changes_that_a_mean_or_a_norm_would_miss_are_found(ms_device, shape, masked):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(ms_device)
    if masked:
        x[0, 2] = -math.inf
    trace = holding(x)
    for name, change in CHANGES.items():
        change(changed := x.clone())
        assert trace.first_difference(holding(changed)) is not None, name
    for same in (x.cpu(), x.T.contiguous().T):
        assert trace.first_difference(holding(same), rtol=0, atol=0) is None
    assert trace.first_difference(holding(x * (1 + 1e-6))) is None


def test_the_tolerance_is_that_of_the_root_mean_square():
    generator = torch.Generator().manual_seed(0)
    for size in (100, 5000, 70_001):
        x, noise = torch.randn(2, size, generator=generator) * 10
        ours, theirs = holding(x), holding(x + noise * 1e-3)
        assert ours.first_difference(theirs, rtol=2e-3, atol=0) is None
        assert ours.first_difference(theirs, rtol=5e-4, atol=0) is not None
    x[0], nudged = 1, x[:99].clone()
    nudged[0] = 1 + 2**-23
    assert holding(x[:99]).first_difference(holding(nudged), rtol=0, atol=0) is not None


def test_a_large_tensor_is_read_in_pieces_whose_order_counts():
    rows = torch.arange(3.0)[:, None].expand(3, 2**21 + 1)
    ours, theirs = (traced(torch.detach, x) for x in (rows, rows.flip(0)))
    assert ours.first_difference(theirs) is not None
    assert ours.first_difference(traced(torch.detach, rows.contiguous()), 0, 0) is None


def test_runs_part_at_another_call_shape_dtype_or_integer():
    x, tokens = torch.ones(4), torch.arange(20_000, 20_004)
    ours = traced(torch.sin, x)
    assert "has <outside>:cos[0] here" in ours.first_difference(traced(torch.cos, x)).reason
    assert "shape" in ours.first_difference(traced(torch.sin, x[:2])).reason
    assert "dtype" in ours.first_difference(traced(torch.sin, x.half())).reason
    assert ours.first_difference(traced(torch.sin, x.half()), rtol=1e-3) is None
    longer = traced(lambda: torch.sin(x).abs())
    assert ours.first_difference(longer).address == "<outside>:abs[0]"
    assert longer.first_difference(ours).address == "<outside>:abs[0]"
    assert holding(tokens).first_difference(holding(tokens + 1), rtol=0.1) is not None


def test_uninitialised_memory_is_no_difference():
    def fill(junk):
        torch.full((64,), junk)
        with Trace() as trace:
            torch.empty(64)[:2] = 1
        return trace

    assert fill(1.0).first_difference(fill(2.0)) is None


def test_a_pickle_loads_in_a_process_without_the_device(ms_device, tmp_path):
    with torch.inference_mode():
        trace = traced(Net().to(ms_device), inputs(ms_device), keep=":sum[0]")
    (tmp_path / "trace").write_bytes(pickle.dumps(trace))
    script = f"""
import pickle, sys
sys.path[:] = {sys.path}
from helpers.addressed import Net, inputs
from modestack.modes import Trace
theirs, net, x = pickle.loads(open({str(tmp_path / "trace")!r}, "rb").read()), Net(), inputs()
assert theirs[":sum[0]"].is_cpu
for scale in (1, 2):
    net.blocks[1].fc.bias.data *= scale
    with Trace() as ours:
        net(x)
    print(getattr(ours.first_difference(theirs), "address", None))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=200)
    assert output.split() == ["None", "blocks.1.fc:linear[0]"]


def test_it_holds_no_activation_and_stops_listing(monkeypatch):
    monkeypatch.setattr(_trace, "_ROWS", 50)
    net, x = Net(), inputs()
    with Trace(keep=":sum[0]") as trace:
        activation = weakref.ref(net.blocks[0](x))
        assert activation() is None
        torch.utils.swap_tensors(x + 1, x + 2)
        net(x), net(x), net(x), net(x)
    assert len(trace.history(":sum[0]")) == 4
    assert str(trace).endswith("not listed")
    with pytest.warns(UserWarning, match="agree as far as they are listed"):
        assert trace.first_difference(trace) is None

    with Trace():
        for _ in range(50):
            x + 1
        tracemalloc.start()
        for _ in range(500):
            x + 1
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert grown < 5000


UNUSUAL = {
    "meta": lambda: torch.ones(2, device="meta").sin().shape,
    "empty": lambda: torch.ones(0, 3).sum(0),
    "bool": lambda: torch.arange(3) > 1,
    "complex": lambda: torch.ones(2, dtype=torch.cfloat).mul(1j).conj(),
    "float8": lambda: torch.ones(2).to(torch.float8_e4m3fn).float(),
    "uint4": lambda: torch.empty(2, dtype=torch.uint4).shape,
    "sparse": lambda: (torch.eye(3).to_sparse() * 2).to_dense(),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged).values(),
    "lazy": lambda: nn.LazyLinear(2).double()(torch.ones(1, 3).double()).shape,
    "vmap": lambda: torch.vmap(torch.func.grad(lambda x: x.sin().sum()))(torch.ones(2, 3)),
    "jvp": lambda: torch.func.jvp(torch.sin, (torch.ones(2),), (torch.ones(2),)),
    "autocast": torch.autocast("cpu")(
        lambda: F.linear(torch.ones(99, 3), torch.ones(99, 3)).float()
    ),
    "jit": lambda: torch.jit.trace(lambda x: x.sin(), torch.ones(2))(torch.ones(3)),
    "make_fx": lambda: make_fx(torch.sin)(torch.ones(2)).code,
}
if not hasattr(torch.jit, "trace"):
    del UNUSUAL["jit"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_tensors_and_transforms_work_as_without_it(name):
    expected, traces = UNUSUAL[name](), [Trace(keep="*"), Trace()]
    for trace in traces:
        torch.manual_seed(0)
        with trace:
            actual = UNUSUAL[name]()
        assert str(actual) == str(expected)
    assert len(str(traces[0]).splitlines()) > 1
    assert traces[0].first_difference(pickle.loads(pickle.dumps(traces[1]))) is None


def test_values_that_could_not_be_compared_are_reported():
    real, meta = traced(Net(), inputs()), traced(Net().to("meta"), inputs("meta"))
    with pytest.warns(UserWarning, match=r"not compared, the first at blocks\.0\.fc"):
        assert real.first_difference(meta) is None


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="pattern"):
        Trace(keep=[nn.Linear])
    with pytest.raises(TypeError, match="keep takes patterns"):
        Trace(keep=True)
    with pytest.raises(TypeError, match="takes a Trace"):
        Trace().first_difference({})
    with pytest.raises(ValueError, match="0 or more"):
        Trace().first_difference(Trace(), rtol=-1)


@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode])
def test_a_write_between_two_chosen_modules_is_noticed(scope):
    net = nn.Sequential(nn.Tanh(), nn.Identity(), nn.Flatten(0))

    def run(change):
        net[1].forward = lambda x: x.add_(change)
        with scope(), ms.attach(net, trace := Trace(), where=["0", "2"]):
            net(inputs())
        return trace

    assert run(0).first_difference(run(1)).address == "2:flatten[0]"


def test_a_write_that_it_does_not_see_is_noticed_at_the_next_view():
    def run(change):
        hidden = inputs() + 1
        with ms.suspend(Trace):
            hidden += change
        hidden.view(-1)

    assert traced(run, 0).first_difference(traced(run, 1)).address == "<outside>:view[1]"


def masked(scores, dtype):
    mask = torch.full((80, 80), torch.finfo(dtype).min, dtype=dtype, device=scores.device).triu(1)
    return traced(torch.add, scores.to(dtype), mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_mask_of_the_least_value_neither_hides_nor_makes_a_difference(ms_device, dtype):
    scores = torch.linspace(-30, 30, 6400).view(80, 80)
    ours = masked(scores.to(ms_device), dtype)
    assert ours.first_difference(masked(scores, torch.float32), rtol=2e-2) is None
    assert ours.first_difference(masked(scores.flip(0), dtype), rtol=2e-2) is not None
    assert holding(torch.tensor([-math.inf], dtype=dtype)).first_difference(
        holding(torch.tensor([torch.finfo(dtype).min], dtype=dtype))
    )


def test_the_precision_of_matmuls_does_not_reach_its_summaries():
    x = torch.linspace(-1, 2, 10_000).sin()
    expected, before = holding(x), torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("medium")
        actual = holding(x)
    finally:
        torch.set_float32_matmul_precision(before)
    assert actual.first_difference(expected, rtol=0, atol=0) is None


def test_comparing_two_empty_traces_gets_a_warning():
    with pytest.warns(UserWarning, match="nothing was compared"):
        assert Trace().first_difference(Trace()) is None


def test_asking_for_gradients_is_no_difference():
    asking = traced(lambda: inputs().requires_grad_().sin())
    assert asking.first_difference(traced(lambda: inputs().sin())) is None
