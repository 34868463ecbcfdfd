"""The modes that ask who made a call get the same answer, however the layers above pass it on."""

import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import init
from torch.overrides import TorchFunctionMode

import modestack as ms
from modestack.modes import CheckFinite, Record, Replace, SkipInit


class Helped(ms.Mode):
    def fallback(self, call):
        return self.forward(call)

    def forward(self, call):
        return call.proceed()


class Descending(Helped):
    descend = True


class Decorated(ms.Mode):
    @torch.no_grad()
    def fallback(self, call):
        return call.proceed()


class CallsAgain(Helped):
    def forward(self, call):
        return call.func(*call.args, **call.kwargs)


class PlainHelped(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.forward(func, args, kwargs or {})

    def forward(self, func, args, kwargs):
        return func(*args, **kwargs)


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class PlainDecorated(TorchFunctionMode):
    @wrapped
    @torch.no_grad()
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


KINDS = [Helped, Descending, Decorated, CallsAgain, PlainHelped, PlainDecorated]


@pytest.fixture(
    params=[*([kind] for kind in KINDS), KINDS], ids=[*(k.__name__ for k in KINDS), "all"]
)
def above(request):
    return ms.use(*(kind() for kind in request.param))


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def test_skip_init_lets_distributions_draw(above):
    normal = torch.distributions.Normal(torch.zeros(4), 1)
    torch.manual_seed(0)
    with SkipInit(), above:
        sample = normal.rsample()
    torch.manual_seed(0)
    assert torch.equal(sample, normal.rsample())


@pytest.mark.timeout(30)
def test_skip_init_skips_the_elaborate_initialisers(above):
    tensor, state = torch.full((3, 3), 99.0), torch.get_rng_state()
    with SkipInit(), above:
        init.trunc_normal_(tensor), init.orthogonal_(tensor), init.sparse_(tensor, 0.5)
    assert tensor.tolist() == [[99] * 3] * 3
    assert torch.equal(torch.get_rng_state(), state)


def test_record_and_check_finite_name_the_users_line(above):
    x, norm = torch.zeros(2), nn.LayerNorm(2, eps=0)
    with pytest.raises(FloatingPointError) as caught, Record() as record, CheckFinite(), above:
        site = next_line()
        norm(F.relu(x + x))
    assert str(caught.value).endswith(f" at {site}")
    for name in ("Tensor.add", "F.relu", "F.layer_norm"):
        assert record.rows[name].sites == {site: 1}


def test_a_call_inside_a_torch_function_has_the_users_line(above):
    x, record = torch.ones(1, 2), Record()
    record.descend = True
    with record, above:
        site = next_line()
        F.normalize(x)
    assert record.rows["Tensor.div"].sites == {site: 1}


def test_a_call_that_a_layer_makes_for_itself_has_that_layers_line(above):
    def replacement(x):
        sites.append(next_line())
        return x.cos()

    x, sites = torch.ones(2), []
    with Record() as record, Helped(), Replace({torch.sin: replacement}), above:
        x.sin()
    assert list(record.rows["Tensor.cos"].sites) == sites


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Helped, CallsAgain, PlainHelped])
def test_skip_init_knows_its_caller_in_compiled_code(kind):
    def function(x):
        sample = torch.distributions.Normal(x, 1.0, validate_args=False).rsample()
        return sample, init.orthogonal_(x.clone()), init.trunc_normal_(x.clone())

    x = torch.full((3, 3), 99.0)
    torch.compiler.reset()
    torch.manual_seed(0)
    with SkipInit(), kind():
        actual = torch.compile(function, backend="aot_eager")(x)
    torch.manual_seed(0)
    torch.testing.assert_close(actual, (x + torch.randn(3, 3), x, x))
