"""Convolutions of sharded tensors equal one process, and send only their halos."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import modestack as ms
from benchmarks.traffic import Traffic
from helpers.ranks import DEVICE, grid, on_2_3_and_4_ranks
from helpers.spatial_checks import assert_same, check, check_or_refuse, randn, treat_shards_as_large
from modestack.distributed import on_mesh, shard

aten = torch.ops.aten
X, WEIGHT, BIAS = randn(2, 2, 5, 12), randn(2, 2, 3, 3), randn(2)

MODULES = {
    "3x3": (partial(nn.Conv2d, 2, 2, 3, padding=1), (2, 2, 5, 12), -1),
    "height": (partial(nn.Conv2d, 2, 3, (5, 3), padding=(2, 0)), (2, 2, 13, 5), -2),
    "batch": (partial(nn.Conv2d, 2, 3, 3), (5, 2, 4, 4), 0),
    "replicated": (partial(nn.Conv2d, 2, 3, 3), (2, 2, 4, 4), None),
    "valid, no bias": (partial(nn.Conv2d, 2, 3, 3, padding="valid", bias=False), (2, 2, 4, 11), -1),
    "even same": (partial(nn.Conv2d, 2, 2, 4, padding="same"), (1, 2, 5, 11), -1),
    "dilated same": (partial(nn.Conv2d, 2, 2, 3, padding="same", dilation=2), (1, 2, 5, 11), -1),
    "strided": (partial(nn.Conv2d, 2, 2, 7, 2, 3), (1, 2, 6, 24), -1),
    "strided, odd": (partial(nn.Conv2d, 2, 2, 3, 2, 1), (1, 2, 6, 13), -1),
    "patches": (partial(nn.Conv2d, 2, 2, 4, 4), (1, 2, 4, 22), -1),
    "skipping": (partial(nn.Conv2d, 2, 2, 1, 3), (1, 2, 4, 14), -1),
    "depthwise": (partial(nn.Conv2d, 3, 6, 7, padding=3, groups=3), (1, 3, 4, 17), -1),
    "halo wider than a shard": (partial(nn.Conv1d, 2, 2, 11, padding=5), (2, 2, 8), -1),
    "empty shards": (partial(nn.Conv2d, 2, 2, 3, padding=1), (2, 2, 3, 1), -1),
    "one output": (partial(nn.Conv1d, 2, 2, 9), (2, 2, 9), -1),
    "mostly padding": (partial(nn.Conv1d, 2, 2, 2, padding=9), (2, 2, 3), -1),
    "unbatched": (partial(nn.Conv2d, 2, 3, 3, padding=1), (2, 4, 9), -1),
    "depth": (partial(nn.Conv3d, 2, 2, 3, padding=1), (1, 2, 8, 3, 3), 2),
    **{
        mode: (partial(nn.Conv2d, 2, 2, 5, padding=2, padding_mode=mode), (1, 2, 4, 10), -1)
        for mode in ("reflect", "replicate", "circular")
    },
    "transposed 1d": (partial(nn.ConvTranspose1d, 2, 4, 3, 2, 1, 1, 2, dilation=2), (2, 2, 9), -1),
    "transposed 2d": (partial(nn.ConvTranspose2d, 2, 3, 4, 2, 1), (1, 2, 3, 8), -1),
    "transposed 3d": (partial(nn.ConvTranspose3d, 2, 2, 2, 3), (2, 2, 5, 2), -2),
}


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":
        treat_shards_as_large(monkeypatch)


def as_function(module):
    names = [name for name, _ in module.named_parameters()]

    def fn(x, *params):
        return torch.func.functional_call(module, dict(zip(names, params, strict=True)), x)

    return fn, [randn(*p.shape) for p in module.parameters()]


@on_2_3_and_4_ranks
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", MODULES)
def test_modules_equal_one_process(ms_mesh, ranks, case):
    build, shape, dim = MODULES[case]
    fn, params = as_function(build())
    check(ms_mesh, dim, fn, randn(*shape), *params)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dims", [(0, 3), (2, 3), (3, 2), (3, 3), (None, 3)], ids=str)
@pytest.mark.parametrize("shape", [(2, 2, 8, 8), (1, 2, 5, 3)], ids=str)
def test_a_grid_equals_one_process(any_size, dims, shape):
    check(grid(), dims, partial(F.conv2d, padding=1), randn(*shape), WEIGHT, BIAS)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["rows", "columns"])
def test_each_sub_mesh_works_on_its_own_data(name):
    mesh = grid()[name]
    x = randn(2, 2, 4, 9, seed=int(mesh.mesh[0]))
    check(mesh, -1, partial(F.conv2d, padding=1), x, WEIGHT, BIAS, slack=0)


@pytest.mark.ranks(3)
def test_a_large_shard_is_convolved_where_it_lies(ms_mesh):
    x = randn(1, 2, 256, 1540)
    check(ms_mesh, -1, partial(F.conv2d, padding=1), x, WEIGHT, BIAS, twice=False)
    with on_mesh(ms_mesh):
        sharded = shard(x, -1)
        F.conv2d(sharded, WEIGHT, padding=1)  # the first call also rehearses
        with torch.profiler.profile(record_shapes=True) as profile:
            F.conv2d(sharded, WEIGHT, padding=1)
    widths = {e.input_shapes[0][-1] for e in profile.events() if e.name == "aten::convolution"}
    assert widths == {3, sharded.to_local().shape[-1]}


PLAIN = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
TRANSPOSED = ([2, 2], [1, 1], [1, 1], True, [1, 1], 1)
SPELLINGS = {
    "keywords": lambda x, w, b: torch.conv2d(bias=b, weight=w, input=x, padding=[1]),
    "aten": lambda x, w, b: aten.conv2d(x, w, b, [1, 1], [1, 1]),
    "aten overload": lambda x, w, b: aten.conv2d.default(x, w, b, [2, 2]),
    "aten same": lambda x, w, b: aten.conv2d.padding(x, w, b, [1, 1], "same"),
    "aten valid by default": lambda x, w, b: aten.conv2d.padding(x, w, b),
    "aten transposed": lambda x, w, b: aten.conv_transpose2d.input(x, w, b, [2, 2]),
    "convolution": lambda x, w, b: torch.convolution(x, w, b, *PLAIN),
    "convolution transposed": lambda x, w, b: torch.convolution(x, w, b, *TRANSPOSED),
    "aten convolution": lambda x, w, b: aten.convolution.default(x, w, b, *PLAIN),
    "computed weight": lambda x, w, b: F.conv2d(x, w / w.norm(), b.exp(), padding=1),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_equals_one_process(ms_mesh, spelling):
    check(ms_mesh, -1, SPELLINGS[spelling], X, WEIGHT, BIAS)


@on_2_3_and_4_ranks
@pytest.mark.parametrize(
    ("kernel", "stride", "columns"), [(1, 1, 0), (2, 2, 0), (3, 1, 1), (7, 1, 3)]
)
def test_each_neighbour_is_sent_just_its_halo(ms_mesh, ranks, kernel, stride, columns):
    x = randn(2, 2, 8, 48)
    conv = partial(F.conv2d, stride=stride, padding=columns)
    traffic = check(ms_mesh, -1, conv, x, randn(2, 2, kernel, kernel), twice=False)
    neighbours = 1 if dist.get_rank() in (0, ranks - 1) else 2
    assert traffic.bytes["send"] == neighbours * columns * x[..., 0].nbytes
    assert traffic.messages["send"] == neighbours * (columns > 0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.ConvTranspose2d(4, 2, 3),
        nn.AvgPool2d(3, 7),
    ).double()


def trains_as_one_process(mesh, run, model, x, **tolerances):
    """`run(model, x)` gives the same result and gradients, sharded or not."""
    twin, x = copy.deepcopy(model), x.detach().requires_grad_()
    expected = run(twin, x)
    expected.square().sum().backward()
    with on_mesh(mesh, strict=True):
        sharded = shard(x.detach(), -1).requires_grad_()
        out = run(model, sharded)
        loss = out.square().sum()
    loss.backward()
    assert_same(out, expected, **tolerances)
    assert_same(sharded.grad, x.grad, **tolerances)
    grads = [[p.grad for p in m.parameters()] for m in (model, twin)]
    assert_close(*grads, **tolerances)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("width", [4, 12])  # 4 leaves a rank with nothing
def test_checkpoint_gives_the_same_gradients(ms_mesh, any_size, reentrant, width):
    def run(model, x):
        for segment in (model[:2], model[2], model[3], model[4], model[5:]):
            x = ms.checkpoint(segment, x, use_reentrant=reentrant)
        return x

    trains_as_one_process(ms_mesh, run, network(), randn(2, 2, 6, width))


@pytest.mark.ranks(2, timeout=180)
def test_a_compiled_model_gives_the_same_gradients(ms_mesh):
    def run(model, x):
        return (torch.compile(model, backend="aot_eager") if type(x) is DTensor else model)(x)

    trains_as_one_process(ms_mesh, run, network(), X)


@pytest.mark.ranks(2)
def test_autocast_gives_the_same_dtypes_and_values(ms_mesh, any_size):
    def run(model, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(x)

    trains_as_one_process(ms_mesh, run, network().float(), X.float(), rtol=0.03, atol=0.01)


@pytest.mark.ranks(3)
def test_a_gradient_penalty_equals_one_process(ms_mesh, any_size):
    def run(model, x):
        out = model(x).tanh()
        return torch.autograd.grad(out.sum(), x, create_graph=True)[0]

    trains_as_one_process(ms_mesh, run, network(), X)


@pytest.mark.ranks(2)
def test_a_plan_made_in_inference_mode_serves_for_training(ms_mesh):
    x = randn(1, 2, 7, 10)
    with torch.inference_mode(), on_mesh(ms_mesh, strict=True):
        out = network()(shard(x, -1))
    assert_same(out, network()(x).detach())
    trains_as_one_process(ms_mesh, nn.Module.__call__, network(), x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("frozen", ["0.weight", "0.bias", "0."])
def test_frozen_parameters_get_no_gradient(ms_mesh, any_size, frozen):
    model = network()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    trains_as_one_process(ms_mesh, nn.Module.__call__, model, X)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("last", ["input", "weight"])
@pytest.mark.parametrize("padding", [0, 1])
def test_channels_last_carries_over(ms_mesh, any_size, last, padding):
    operands = {"input": X.float(), "weight": WEIGHT.float()}
    operands[last] = operands[last].contiguous(memory_format=torch.channels_last)
    x, weight = operands.values()
    with on_mesh(ms_mesh):
        out = F.conv2d(shard(x, -1), weight, padding=padding)
    expected = F.conv2d(x, weight, padding=padding)
    assert out.stride() == expected.stride()
    assert out.to_local().is_contiguous(memory_format=torch.channels_last)
    assert_same(out, expected)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("placement", [Replicate(), Shard(0), Shard(2), Partial()], ids=str)
def test_a_gradient_may_arrive_in_any_placement(ms_mesh, placement):
    x, weight, seed = X.clone().requires_grad_(), WEIGHT.clone().requires_grad_(), X.flip(0)
    if placement.is_partial():
        placed = DTensor.from_local(seed / 3, ms_mesh, [placement])
    else:
        placed = distribute_tensor(seed, ms_mesh, [placement])
    with on_mesh(ms_mesh):
        out = F.conv2d(shard(x, -1), weight, padding=1)
    expected = torch.autograd.grad(F.conv2d(x, weight, padding=1), [x, weight], seed)
    assert_close(torch.autograd.grad(out, [x, weight], placed), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("plain_input", [False, True])
def test_a_replicated_dtensor_weight_gets_a_replicated_gradient(ms_mesh, plain_input):
    weight = WEIGHT.clone().requires_grad_()
    placed = distribute_tensor(WEIGHT, ms_mesh, [Replicate()]).requires_grad_()
    with on_mesh(ms_mesh, strict=True):
        F.conv2d(X if plain_input else shard(X, -1), placed, padding=1).square().sum().backward()
    F.conv2d(X, weight, padding=1).square().sum().backward()
    assert placed.grad.placements == (Replicate(),)
    assert_same(placed.grad, weight.grad)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:on_mesh has no sharding rule")
@pytest.mark.parametrize("divided", ["channels", "weight"])
def test_other_shardings_are_gathered_unless_strict(ms_mesh, divided):
    def convolve():
        if divided == "channels":
            return F.conv2d(shard(X, 1), WEIGHT, padding=1)
        return F.conv2d(shard(X, -1), shard(WEIGHT, 0), padding=1)

    with on_mesh(ms_mesh):
        assert_same(convolve(), F.conv2d(X, WEIGHT, padding=1))
    with on_mesh(ms_mesh, strict=True), pytest.raises(NotImplementedError, match="convolution"):
        convolve()


@pytest.mark.ranks(2)
def test_changing_the_input_before_backward_raises_as_in_torch(ms_mesh):
    with on_mesh(ms_mesh):
        x = shard(X, -1)
        x += F.conv2d(x, WEIGHT.clone().requires_grad_(), padding=1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            x.sum().backward()


@pytest.mark.ranks(2)
def test_forward_mode_raises_rather_than_lose_a_tangent(ms_mesh):
    with on_mesh(ms_mesh), forward_ad.dual_level():
        weight = forward_ad.make_dual(WEIGHT, WEIGHT)
        with pytest.raises(NotImplementedError, match="forward mode"):
            F.conv2d(shard(X, 0), weight)


class Shifted(ms.Mode):
    @ms.handles(F.conv2d)
    def shift(self, call):
        return call.proceed().tanh() + 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("below", [False, True])
def test_another_mode_applies_once_above_or_below(ms_mesh, below):
    with contextlib.ExitStack() as stack:
        for mode in [Shifted(), on_mesh(ms_mesh)][:: 1 if below else -1]:
            stack.enter_context(mode)
        out = F.conv2d(shard(X, -1), WEIGHT, padding=1)
    assert_same(out, F.conv2d(X, WEIGHT, padding=1).tanh() + 1)


@pytest.mark.ranks(2)
def test_a_rank_keeps_half_the_activations_and_reduces_once(ms_mesh, any_size):
    model = nn.Sequential(
        *(m for _ in range(3) for m in (nn.Conv2d(2, 2, 3, padding=1), nn.ReLU()))
    )

    def kept(x):
        storages = {}

        def note(tensor):
            with torch.no_grad():
                local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            storages[local.untyped_storage().data_ptr()] = local.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return model(x).sum(), sum(storages.values())

    x = torch.ones(2, 2, 32, 64)
    with on_mesh(ms_mesh):
        loss, ours = kept(shard(x, -1))
    assert ours <= 0.55 * kept(x)[1]
    with Traffic() as traffic:
        loss.backward()
    assert traffic.messages == {"send": 2, "recv": 2, "allreduce": 1}


MISTAKES = {
    "channels": lambda x: F.conv2d(x, randn(2, 3, 3, 3), padding=1),
    "dtype": lambda x: F.conv2d(x, WEIGHT.float(), padding=1),
    "bias dtype": lambda x: F.conv2d(x, WEIGHT, BIAS.float(), padding=1),
    "bias size": lambda x: F.conv2d(x, WEIGHT, randn(3), padding=1),
    "kernel too large": lambda x: F.conv2d(x, randn(2, 2, 3, 13)),
    "groups": lambda x: F.conv2d(x, WEIGHT, groups=2),
    "stride": lambda x: F.conv2d(x, WEIGHT, stride=0),
    "negative padding": lambda x: F.conv2d(x, WEIGHT, padding=-1),
    "strided same": lambda x: F.conv2d(x, WEIGHT, stride=2, padding="same"),
    "unknown padding": lambda x: F.conv2d(x, WEIGHT, padding="full"),
    "three strides": lambda x: F.conv2d(x, WEIGHT, stride=(1, 1, 1)),
    "dims": lambda x: F.conv1d(x, WEIGHT[0]),
    "weight dims": lambda x: F.conv2d(x, WEIGHT[0]),
    "output padding": lambda x: F.conv_transpose2d(x, WEIGHT, output_padding=1),
    "nothing left": lambda x: F.conv_transpose2d(x, WEIGHT, padding=(0, 7)),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_on_every_rank_before_any_message(ms_mesh, mistake):
    for dim in (-1, 0):  # the batch leaves a rank with nothing, and so with no kernel to object
        assert not check_or_refuse(ms_mesh, dim, MISTAKES[mistake], X)


def with_fsdp(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for layer in (model[0], model[3], model):
        fully_shard(layer, mesh=mesh)
    return model


def with_ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("data_parallel", [with_ddp, with_fsdp])
def test_data_parallelism_over_the_other_mesh_dim_averages_the_gradients(data_parallel):
    whole, model = network(), data_parallel(network(), grid()["rows"])
    (whole(X).square().sum() / 2).backward()
    with on_mesh(grid()["columns"]):
        loss = model(shard(X.chunk(2)[grid()["rows"].get_local_rank()], -1)).square().sum()
    loss.backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)
