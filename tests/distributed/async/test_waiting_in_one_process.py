"""What can be shown without peers: overlap, and `CommTensor` as an ordinary tensor."""

import copy
import ctypes
import itertools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

import modestack as ms
from modestack.distributed import CommTensor, auto_wait
from modestack.distributed._async.memory_regions import RegionIndex, regions
from modestack.distributed._async.pending import Collective, pending


def random_view(buffer, rng):
    view = buffer.view(rng.choice([torch.uint8, torch.int16, torch.int32]))
    view = view.view(rng.choice([(-1,), (4, -1), (2, 3, -1)]))
    index = tuple(
        slice(rng.randrange(n), rng.randrange(n + 1), rng.randint(1, 3)) for n in view.shape
    )
    view = view[index].permute(rng.sample(range(view.dim()), view.dim()))
    return view.expand(2, *view.shape) if rng.random() < 0.2 else view


def test_regions_overlap_exactly_when_a_write_to_one_shows_in_the_other():
    rng, buffer, answers = random.Random(0), torch.zeros(192, dtype=torch.uint8), []
    for _ in range(3000):
        a, b = random_view(buffer, rng), random_view(buffer, rng)
        buffer.zero_()
        a.fill_(-1)
        answers.append(bool(b.any()))
        assert any(x.overlaps(y) for x in regions([a]) for y in regions([b])) == answers[-1]
    assert sum(answers) > 20


def test_column_blocks_of_a_large_matrix_are_disjoint():
    left, right = regions(torch.empty(4096, 64).chunk(2, dim=1))
    assert not left.overlaps(right)


def test_the_index_finds_exactly_the_regions_that_overlap():
    rng, buffer, index = random.Random(0), torch.zeros(192, dtype=torch.uint8), RegionIndex()
    filed, hits = {}, 0
    for number in range(600):
        found = regions([random_view(buffer, rng)])
        expected = {n for n, ours in filed.items() for x in ours for y in found if x.overlaps(y)}
        assert set(index.overlapping(found)) == expected
        hits += len(expected)
        filed[number] = found
        index.add(number, found)
        if rng.random() < 0.5:
            index.remove(gone := rng.choice(list(filed)))
            del filed[gone]
    assert hits > 100


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_comm_tensor_keeps_requires_grad_and_passes_gradients_on(grad_mode, ms_device):
    t = torch.ones(3, device=ms_device, requires_grad=True)
    with grad_mode():
        wrapped = CommTensor(t)
    assert wrapped.requires_grad and not CommTensor(t.detach()).requires_grad
    (wrapped[1:] * 2).sum().backward()
    assert t.grad.tolist() == [0, 2, 2]


def test_autograd_sees_a_write_through_a_comm_tensor(ms_device):
    leaf = torch.ones(3, device=ms_device, requires_grad=True)
    t = leaf * 1
    square = t * t
    CommTensor(t).mul_(3)
    t.sum().backward(retain_graph=True)
    assert leaf.grad.tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.sum().backward()


def assign_data(t):
    t.data = torch.ones(5, device=t.device)
    return t + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.t_().contiguous(),
        lambda t: t.unsqueeze_(0) + 1,
        lambda t: torch.ones(3, out=t.resize_(0), device=t.device) * 2,
        lambda t: t.add_(1)[1],
        lambda t: torch.view_as_complex(t).conj().imag * 1,
        lambda t: t.view(torch.int32) + 0,
        lambda t: t[:0].sum(),
        lambda t: t.apply_(lambda value: value + 1) * 1 if t.is_cpu else t.cpu(),
        copy.deepcopy,
        assign_data,
    ],
)
def test_comm_tensor_computes_as_its_tensor_does(function, ms_device):
    expected = function(torch.arange(6.0, device=ms_device).view(3, 2))
    result = function(CommTensor(torch.arange(6.0, device=ms_device).view(3, 2)))
    assert (result.shape, result.tolist()) == (expected.shape, expected.tolist())


@pytest.mark.parametrize("value", [[1.0], torch.ones(2).to_sparse()], ids=["list", "sparse"])
def test_comm_tensor_refuses_what_it_cannot_wrap(value):
    with pytest.raises(TypeError, match="CommTensor wraps a"):
        CommTensor(value)


def test_leaving_auto_wait_removes_no_other_dispatch_mode():
    class Other(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    block, other = auto_wait(), Other()
    with Other():  # puts torch's process-wide flags right afterwards
        block.__enter__()
        with other:
            block.__exit__(None, None, None)
            assert _get_current_dispatch_mode_stack()[1:] == [other]
    with pytest.raises(ms.StackError, match="without having been entered"):
        block.__exit__(None, None, None)


def test_other_modes_and_the_default_device_are_as_they_were_in_backward(ms_device):
    class Seen(ms.Mode):
        def fallback(self, call):
            calls.append(call.func)
            return call.proceed()

    calls, devices = [], []
    x = torch.ones(1, device=ms_device, requires_grad=True)
    x.register_hook(lambda _: devices.append(torch.empty(1).device.type))
    with ms.device("meta"), Seen(), auto_wait():
        x.backward()
    assert calls == [torch.Tensor.backward] and devices == ["meta"]


class Arrival:
    """Work that leaves zeros in a tensor until it is waited for."""

    def __init__(self, tensor):
        self.memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.data = self.memory.clone()
        self.memory.zero_()

    def wait(self):
        self.memory.copy_(self.data)


def in_flight(tensor):
    """A copy of `tensor` that a collective is still writing."""
    if tensor.layout is not torch.strided:
        return tensor
    with ms.suspend_all():
        tensor = tensor.clone()
        work = Arrival(tensor)
    collective = Collective("recv_", None, uses_streams=False)
    collective.work = work
    collective.add([], [tensor], [])
    return tensor


def finish_all():
    for collective in pending.all():
        collective.wait()


def assigned(index):
    x = torch.zeros(1, 4)
    x[:, [index[0], index[1]]] = 1
    return x


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("wrap", [False, True], ids=["auto_wait", "CommTensor"])
@pytest.mark.parametrize(
    "function",
    [
        lambda t: torch.eye(4)[:, [t[0], t[1]]],
        assigned,
        lambda t: torch.LongTensor([t[0], t[1]]),
        lambda t: torch.arange(4).tensor_split(t)[1],
        lambda t: torch.sparse_csr_tensor([0, 1], [t[0]], [1.0], (1, 4)).to_dense(),
        lambda t: torch.tensordot(*torch.arange(16.0).view(2, 2, 2, 2), dims=t.view(2, 1)),
    ],
)
def test_indices_that_torch_reads_without_an_operator_are_waited_for(function, wrap):
    index = torch.tensor([1, 2])
    with nullcontext() if wrap else auto_wait():
        result = function(CommTensor(in_flight(index)) if wrap else in_flight(index))
    assert result.tolist() == function(index).tolist()


@pytest.mark.parametrize("wrap", [False, True], ids=["auto_wait", "CommTensor"])
@pytest.mark.parametrize("name", [name for name in dir(torch.Tensor) if name.endswith("data_ptr")])
def test_taking_a_pointer_waits(name, wrap):
    t = in_flight(torch.ones(1))
    with nullcontext() if wrap else auto_wait():
        address = getattr(CommTensor(t) if wrap else t, name)()
    assert ctypes.c_float.from_address(address).value == 1


def test_copies_of_comm_tensors_keep_their_attributes_and_share_what_they_shared():
    whole = CommTensor(in_flight(torch.ones(4)))
    whole.tag = "bucket"
    part, twin = copy.deepcopy([whole[2:], whole])
    twin.add_(1)
    assert (part.tolist(), whole.tolist()) == ([2, 2], [1] * 4)
    assert twin.tag == pickle.loads(pickle.dumps(whole)).tag == "bucket"


def test_a_higher_order_operator_waits():
    x = in_flight(torch.ones(2))
    with auto_wait():
        result = torch.cond(torch.tensor(True), lambda: x * 2, lambda: x * 3)
    assert result.tolist() == [2, 2]


def test_a_comm_tensor_waits_on_another_thread():
    wrapped = CommTensor(in_flight(torch.ones(2)))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(wrapped.tolist).result() == [1, 1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [False, True], ids=["auto_wait", "CommTensor"])
def test_no_torch_function_reads_data_that_has_not_arrived(wrap):
    from torch.testing._internal.common_methods_invocations import op_db

    def run(op, sample, prepare):
        arguments = sample.input, sample.args, sample.kwargs
        first, args, kwargs = tree_map_only(torch.Tensor, prepare, arguments)
        torch.manual_seed(0)
        with nullcontext() if wrap or prepare is torch.clone else auto_wait():
            return op(first, *args, **kwargs)

    def guarded(tensor):
        dense = tensor.layout is torch.strided
        return CommTensor(in_flight(tensor)) if wrap and dense else in_flight(tensor)

    wrong, compared = {}, 0
    for op in op_db:
        if "empty" in op.name or "resize" in op.name or not op.supports_dtype(torch.float32, "cpu"):
            continue
        for sample in list(itertools.islice(op.sample_inputs("cpu", torch.float32), 12))[::3]:
            try:
                expected = run(op, sample, torch.clone)
            except (RuntimeError, AssertionError):  # it needs a GPU, or the sample's own strides
                continue
            try:
                result = run(op, sample, guarded)
                finish_all()
                result = tree_map_only(CommTensor, torch.clone, result)
                torch.testing.assert_close(result, expected, equal_nan=True)
                compared += 1
            except Exception as error:
                wrong[op.full_name] = repr(error)[:120]
            finish_all()
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert compared > 1000


def test_a_block_prints_as_the_call_that_made_it():
    assert repr(auto_wait()) == "auto_wait()"
