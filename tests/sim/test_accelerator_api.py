"""What libraries expect of an accelerator. On a GPU the same tests check sim against CUDA."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import modestack as ms


def test_a_generator_has_a_stream_of_numbers_of_its_own(device):
    def sample(generator):
        return torch.randn(4, device=device, generator=generator).tolist()

    generator = torch.Generator(device).manual_seed(5)
    assert isinstance(generator, torch.Generator)
    assert (generator.device, generator.initial_seed()) == (device, 5)
    default_state = torch.get_device_module(device).get_rng_state()
    first, state, second = sample(generator), generator.get_state(), sample(generator)
    assert second != first == sample(torch.Generator(device=device.type).manual_seed(5))
    assert sample(generator.set_state(state)) == second
    assert torch.equal(torch.get_device_module(device).get_rng_state(), default_state)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), lambda g: g.clone_state()]
)
def test_a_copy_of_a_generator_goes_on_from_the_same_place(device, duplicate):
    generator = torch.Generator(device).manual_seed(5)
    torch.rand(3, device=device, generator=generator)
    other = duplicate(generator)
    assert other.device == device
    assert torch.equal(*(torch.rand(3, device=device, generator=g) for g in (generator, other)))


def test_compiled_code_takes_a_generator(device):
    def noisy(x, generator):
        return x + torch.randn(3, device=device, generator=generator.manual_seed(1))

    x, generator = torch.ones(3, device=device), torch.Generator(device)
    compiled = torch.compile(noisy, backend="aot_eager")
    assert torch.equal(compiled(x, generator), noisy(x, generator))


def test_cpu_generators_are_still_torchs_own(device):
    class Mine(torch.Generator):
        pass

    assert type(torch.Generator()) is type(torch.Generator("cpu")) is type(torch.default_generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert isinstance(Mine(), Mine)
    assert not isinstance(torch.Generator(), Mine)


LOWER = object()


@pytest.mark.parametrize("lower", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, low: F.linear(x, x, x[0]), LOWER),
        (lambda x, low: x @ low, LOWER),
        (lambda x, low: torch.einsum("ij,jk", x, x), LOWER),
        (lambda x, low: F.conv1d(x[None], x[..., None]), LOWER),
        (lambda x, low: F.scaled_dot_product_attention(*[x[None, None]] * 3), LOWER),
        (lambda x, low: nn.GRUCell(4, 4, device=x.device)(x), LOWER),
        (lambda x, low: low.relu() * 2, LOWER),
        (lambda x, low: torch.dot(low[0], low[0]), LOWER),
        (lambda x, low: torch.dot(low[0], x[0]), torch.float32),
        (lambda x, low: low.softmax(0), torch.float32),
        (lambda x, low: low.sum(), torch.float32),
        (lambda x, low: low.sum(dtype=low.dtype), LOWER),
        (lambda x, low: low**2, torch.float32),
        (lambda x, low: 2**low, torch.float32),
        (lambda x, low: F.layer_norm(low, [4], x[0]), torch.float32),
        (lambda x, low: F.mse_loss(low, x), torch.float32),
        (lambda x, low: x.double() @ x.double(), torch.float64),
        (lambda x, low: x.long().sum(), torch.int64),
        (lambda x, low: x.cpu() @ x.cpu(), torch.float32),
    ],
)
def test_autocast_gives_each_operator_cudas_dtype(device, function, expected, lower):
    x = torch.eye(4, device=device)
    with torch.autocast(device.type, lower):
        assert function(x, x.to(lower)).dtype == (lower if expected is LOWER else expected)


def test_autocast_refuses_a_loss_that_needs_float32_probabilities(device):
    x = torch.full((2,), 0.5, device=device)
    with torch.autocast(device.type), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(x, x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_scaled_checkpointed_step_is_that_of_casting_by_hand(device, use_reentrant):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4, device=device), torch.randn(3, 4, device=device, requires_grad=True)
    loss = F.linear(x.half(), model.weight.half(), model.bias.half()).float().exp().mean()
    expected = model.weight - torch.autograd.grad(loss * 64, model.weight)[0] / 64

    scaler = torch.amp.GradScaler(device.type, init_scale=64)
    with torch.autocast(device.type):
        loss = checkpoint(lambda x: model(x).exp(), x, use_reentrant=use_reentrant).mean()
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=1))
    scaler.update()
    torch.testing.assert_close(model.weight, expected)


def test_a_mode_does_not_see_autocasts_casts(device):
    x = torch.eye(2, device=device)
    with torch.autocast(device.type), ms.modes.Record() as record:
        torch.mm(x, x)
    assert list(record.rows) == ["torch.mm"]


def test_memory_is_counted_while_a_tensor_or_a_view_of_it_lives(device):
    gc.collect()
    accelerator, size = torch.accelerator, 2**12
    before = accelerator.memory_allocated()
    accelerator.reset_peak_memory_stats()
    accelerator.reset_accumulated_memory_stats()
    tensor = torch.ones(size, dtype=torch.uint8, device=device)
    view = (tensor + tensor)[1:]
    del tensor
    assert accelerator.memory_allocated(device) == before + size <= accelerator.memory_reserved()
    view.mul_(2)
    del view
    accelerator.empty_cache()
    assert torch.get_device_module(device).memory_allocated() == before
    assert accelerator.max_memory_allocated() == before + 2 * size
    assert accelerator.memory_stats()["allocated_bytes.all.freed"] == 2 * size
    free, total = accelerator.get_memory_info()
    assert 0 < free <= total - before


def test_memory_follows_a_resize_and_belongs_to_one_index(device):
    gc.collect()
    indices = range(torch.accelerator.device_count())
    expected = [torch.accelerator.memory_allocated(index) for index in indices]
    tensor = torch.empty(512, dtype=torch.uint8, device=indices[-1]).resize_(2048)
    expected[-1] += tensor.nbytes
    assert [torch.accelerator.memory_allocated(index) for index in indices] == expected


def test_moving_a_model_keeps_its_parameters_and_their_ties(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    for place in (device, torch.device("cpu"), device):
        model.to(place)(torch.ones(2, device=place)).sum().backward()
        assert model[0].weight is model[1].weight is weight
        assert weight.device == weight.grad.device == place
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        weight.data = torch.ones(2, 2, device="meta")
