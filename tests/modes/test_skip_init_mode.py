import contextlib
import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import init
from torch.overrides import BaseTorchFunctionMode

import modestack as ms
from modestack.modes import CheckFinite, Record, Replace, SkipInit

ARGUMENTS = {"constant_": (3.0,), "sparse_": (0.5,)}
INITIALISERS = [name for name in init.__all__ if name.endswith("_")]
CONSTANT = {"constant_", "ones_", "zeros_", "eye_", "dirac_"}


@contextlib.contextmanager
def no_draws():
    state = torch.get_rng_state()
    yield
    assert torch.equal(torch.get_rng_state(), state)


def target(name, value):
    return nn.Parameter(torch.full((4, 3, 3) if name == "dirac_" else (3, 4), value))


@pytest.mark.timeout(30)
@pytest.mark.parametrize("held", [99.0, math.nan])
@pytest.mark.parametrize("name", INITIALISERS)
def test_random_initialisers_do_nothing_and_constant_ones_fill(name, held):
    initialise = getattr(init, name)
    tensor, expected = target(name, held), target(name, held)
    if name in CONSTANT:
        initialise(expected, *ARGUMENTS.get(name, ()))
    with no_draws(), SkipInit():
        assert initialise(tensor, *ARGUMENTS.get(name, ())) is tensor
    torch.testing.assert_close(tensor, expected, equal_nan=True)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("bounds", [(-2, 2), (0.1, 5), (1.5, 1.6)])
@pytest.mark.parametrize(
    "other",
    [
        BaseTorchFunctionMode,
        Record,
        CheckFinite,
        functools.partial(Replace, {torch.sin: torch.cos}),
    ],
)
def test_trunc_normal_ends_whatever_its_bounds_and_the_other_layers(bounds, other):
    tensor = torch.full((8,), 99.0)
    with no_draws(), ms.use(other(), SkipInit(), other()):
        init.trunc_normal_(tensor, 0, 1, *bounds)
    assert tensor.tolist() == [99] * 8


def test_models_are_built_in_real_memory_without_a_draw():
    with no_draws(), SkipInit():
        model = nn.ModuleDict(
            {
                "attention": nn.TransformerEncoderLayer(8, 2, 8),
                "embedding": nn.Embedding(4, 2, padding_idx=1),
                "others": nn.Sequential(nn.Conv2d(1, 1, 1), nn.LSTM(2, 2), nn.Bilinear(2, 2, 2)),
            }
        )
        model.embedding.weight.data[2:].normal_(std=0.02)
    assert {p.device.type for p in model.parameters()} == {"cpu"}
    assert model.attention.norm1.weight.tolist() == [1] * 8
    assert model.embedding.weight[1].tolist() == [0, 0]


def test_an_initialiser_that_a_library_has_wrapped_is_still_skipped(monkeypatch):
    original = init.normal_
    monkeypatch.setattr(init, "normal_", lambda *args, **kwargs: original(*args, **kwargs))
    with no_draws(), SkipInit():
        init.normal_(torch.empty(2))


def test_a_generator_that_is_passed_is_not_advanced():
    generator = torch.Generator()
    state = generator.get_state()
    with SkipInit():
        init.xavier_normal_(torch.empty(2, 2), generator=generator)
    assert torch.equal(generator.get_state(), state)


def test_other_randomness_and_other_writes_are_as_ever():
    def program():
        torch.manual_seed(0)
        x = torch.randn(3, 3).mul_(2).add_(1).clamp_(-1, 1)
        x[0] = torch.distributions.Normal(x[1], 1).rsample()
        return x, torch.randperm(5), nn.functional.dropout(x), torch.linalg.qr(x).Q, x.is_meta

    with SkipInit():
        actual = program()
    torch.testing.assert_close(actual, program())
