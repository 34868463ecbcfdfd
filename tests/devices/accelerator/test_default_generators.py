"""A generator samples where it lives, and the numbers are then moved."""

import pytest
import torch
from torch import nn

import modestack as ms
from modestack._devices.factories import RULES


def seeded():
    return torch.Generator().manual_seed(7)


def weights():
    return torch.arange(1.0, 21.0).view(4, 5) / 32


DRAWS = {
    "randn": lambda g: torch.randn(3, generator=g),
    "rand": lambda g: torch.rand(2, 3, generator=g, dtype=torch.half),
    "randint": lambda g: torch.randint(high=9, size=(5,), generator=g, device=None),
    "randperm": lambda g: torch.randperm(9, generator=g),
    "normal of size": lambda g: torch.normal(0.0, 1.0, (3,), generator=g),
    "normal of std": lambda g: torch.normal(1.0, weights(), generator=g),
    "normal by keyword": lambda g: torch.normal(mean=weights(), std=weights(), generator=g),
    "rand_like": lambda g: torch.rand_like(weights().T, generator=g),
    "randn_like": lambda g: torch.randn_like(weights(), generator=g),
    "randint_like": lambda g: torch.randint_like(weights(), 9, generator=g),
    "bernoulli": lambda g: torch.bernoulli(weights(), generator=g),
    "bernoulli method": lambda g: weights().bernoulli(0.5, generator=g),
    "multinomial": lambda g: torch.multinomial(input=weights(), num_samples=2, generator=g),
    "multinomial method": lambda g: weights().multinomial(2, generator=g),
    "poisson by position": lambda g: torch.poisson(weights() * 9, g),
    "binomial": lambda g: torch.binomial(weights() * 32, weights(), g),
    "gamma": lambda g: torch._standard_gamma(weights(), g),
    "dirichlet": lambda g: torch._sample_dirichlet(weights(), g),
    "rrelu": lambda g: torch.rrelu(-weights(), training=True, generator=g),
}
FILLS = {
    "bernoulli_": lambda x, g: x.bernoulli_(torch.full(x.shape, 0.5), generator=g),
    "bernoulli_ of itself": lambda x, g: x.abs_().bernoulli_(x, generator=g),
    "cauchy_": lambda x, g: x.cauchy_(generator=g),
    "exponential_": lambda x, g: x.exponential_(generator=g),
    "geometric_": lambda x, g: x.geometric_(0.3, generator=g),
    "log_normal_": lambda x, g: x.log_normal_(generator=g),
    "normal_": lambda x, g: x.normal_(generator=g),
    "random_": lambda x, g: x.random_(0, 9, generator=g),
    "uniform_": lambda x, g: x.uniform_(generator=g),
    "rrelu_": lambda x, g: torch.rrelu_(x, training=True, generator=g),
    "out of a factory": lambda x, g: torch.randn(x.shape, generator=g, out=x),
    "out of a sampler": lambda x, g: torch.bernoulli(x.abs(), generator=g, out=x),
    "out and input": lambda x, g: torch.bernoulli(x.abs_(), generator=g, out=x),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_cpu_generator_gives_the_cpus_numbers_on_the_default(draw, default, as_on_cpu):
    def twice():
        generator = seeded()
        return draw(generator), draw(generator)

    assert {result.device for result in as_on_cpu(twice)} == {default}


@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[1:, ::2]])
def test_a_fill_lands_in_its_tensor(fill, view, as_on_cpu):
    def filled():
        base = -weights()
        target = view(base)
        assert fill(target, seeded()) is target
        return base

    as_on_cpu(filled)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *[(f"{a}{b}_", ()) for a in ("", "xavier_", "kaiming_") for b in ("uniform", "normal")],
        ("trunc_normal_", ()),
        ("orthogonal_", ()),
        ("sparse_", (0.0,)),
    ],
)
def test_initialisers_take_a_cpu_generator(name, args, as_on_cpu):
    def initialised():
        weight = getattr(nn.init, name)(nn.Parameter(weights()), *args, generator=seeded())
        assert weight.is_leaf
        return weight

    as_on_cpu(initialised)


def test_every_function_with_a_generator_has_a_rule():
    schemas = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::")]
    names = {s.name[6:] for s in schemas if any(a.name == "generator" for a in s.arguments)}
    functions = {getattr(owner, name, None) for name in names for owner in (torch, torch.Tensor)}
    missing = {function.__name__ for function in functions - set(RULES) if callable(function)}
    assert missing <= {"_fused_dropout"}  # it has no cpu kernel


def test_gradients_flow_as_on_cpu(default, as_on_cpu):
    def gradients():
        leaf = torch.rand(4, generator=seeded(), requires_grad=True)
        noisy = torch.rrelu(-leaf, training=True, generator=seeded())
        (noisy + (leaf * 2).normal_(generator=seeded()) * leaf).sum().backward()
        return leaf.grad

    assert as_on_cpu(gradients).device == default


def test_an_explicit_device_keeps_torchs_error(default):
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(3, generator=seeded(), device=default)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand_like(weights(), generator=seeded(), device=default)


def test_calls_that_torch_accepts_are_left_alone(default):
    generator = seeded()
    assert torch.multinomial(weights().cpu(), 1, generator=generator).is_cpu
    state = generator.get_state()
    with ms.device("meta"):
        assert torch.randn(10**12, generator=generator).normal_(generator=generator).is_meta
    assert torch.equal(generator.get_state(), state)


def test_the_devices_generator_also_serves_the_cpu(default):
    generator = torch.get_device_module(default).default_generators[default.index]
    generator.manual_seed(7)
    expected = torch.randn(3, generator=generator)
    generator.manual_seed(7)
    with ms.device("cpu"):
        actual = torch.randn(3, generator=generator)
    assert actual.is_cpu
    assert actual.tolist() == expected.tolist()


def test_the_rules_trace_into_one_graph(default):
    def function(x):
        parts = (x + torch.ones(4, dtype=x.dtype)).tensor_split(2)
        drawn = torch.rand_like(x).uniform_() + torch.normal(x, 1.0) + torch.bernoulli(x * 0)
        return parts[0], drawn * 0 + nn.init.normal_(torch.empty(4)) * 0

    x = torch.arange(4.0)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), function(x))
