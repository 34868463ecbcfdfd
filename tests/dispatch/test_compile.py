"""Compiled code against eager code under the same stack: the values, and the number of graphs."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import modestack as ms
from helpers.sample_modes import Descending, Idle, PlainScale, Scale, Shift, raw_stack

X = torch.arange(1.0, 5.0)
BACKENDS = ["eager", "aot_eager", "inductor"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", fullgraph=True):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=fullgraph), counter


def assert_compiles_to_eager(function, *args, backend="aot_eager", fullgraph=True):
    expected = function(*args)
    before = raw_stack()
    fast, counter = compiled(function, backend, fullgraph)
    for _ in range(2):
        torch.testing.assert_close(fast(*args), expected)
    assert raw_stack() == before
    if fullgraph:
        assert counter.frame_count == 1
    return expected


def plus_ones(x):
    return x + torch.ones(4)


@torch.library.custom_op("modestack_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


class Double(ms.Mode):
    @ms.handles(torch.mm, torch.mul, torch.randn_like, F.linear, halve)
    def double(self, call):
        result = call.proceed()
        return result + result


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_graphs_are_reused_for_an_equal_stack_and_for_no_other(backend):
    fast, counter = compiled(plus_ones, backend)
    stacks = [
        (lambda: [Scale(2), Shift(1)], 3, 1),
        (lambda: [Scale(2), Shift(1)], 3, 1),
        (lambda: [Shift(1), Scale(2)], 4, 2),
        (lambda: [Scale(5), Shift(1)], 6, 3),
        (lambda: [Scale(2), Idle()], 2, 4),
        (list, 1, 5),
        (lambda: [Shift(1), Scale(2)], 4, 5),
    ]
    for make, value, graphs in stacks:
        with ms.use(*make()):
            result = fast(X)
        assert torch.equal(result, X + value)
        assert counter.frame_count == graphs


def test_a_changed_parameter_recompiles():
    fast, counter = compiled(plus_ones)
    with Scale(2) as mode:
        first = fast(X)
        mode.factor = 7
        second = fast(X)
    assert (first[0], second[0], counter.frame_count) == (3, 8, 2)


def test_a_changed_device_recompiles_and_an_equal_one_does_not():
    fast, counter = compiled(lambda x: (x + 1, torch.zeros(2)))
    for device, graphs in [("cpu", 1), ("meta", 2), ("cpu", 2), ("meta", 2)]:
        with ms.device(device), Idle():
            assert fast(X)[1].device.type == device
        assert counter.frame_count == graphs


def test_every_kind_of_factory_gets_the_default():
    def function(x):
        return x + 1, torch.arange(2), torch.randn(2), torch.tensor([1.0]), torch.as_tensor(1)

    with ms.device("meta"):
        assert all(made.is_meta for made in compiled(function)[0](X)[1:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("above", [contextlib.nullcontext, PlainScale])
def test_no_handler_fires_twice(backend, above):
    def function(a):
        return torch.mm(a, a), halve(a), a * 3, torch.ops.aten.mul.Tensor(a, a)

    a = torch.ones(32, 32)
    with ms.device("cpu"), Double(), above():
        expected = assert_compiles_to_eager(function, a, backend=backend)
    assert [t[0, 0] for t in expected] == [64, 1, 6, 2]


@pytest.mark.parametrize("make", [torch.tensor, torch.as_tensor, torch.asarray])
def test_a_literal_on_meta_can_be_computed_with(make):
    def function(x):
        return x + make([1.0, 2.0]) * make(3, dtype=torch.float64)

    with ms.device("meta"):
        assert assert_compiles_to_eager(function, torch.ones(2)).is_meta


def test_a_mode_opened_inside_a_custom_op_applies_when_a_graph_calls_the_op():
    @torch.library.custom_op("modestack_tests::scaled_ones", mutates_args=())
    def scaled_ones(x: torch.Tensor) -> torch.Tensor:
        with Scale(3):
            return torch.ones(4)

    scaled_ones.register_fake(torch.empty_like)
    with Idle():
        assert assert_compiles_to_eager(lambda x: scaled_ones(x) + 1, X)[0] == 4


def test_a_function_that_dynamo_hides_from_modes_is_handled():
    class NoNoise(ms.Mode):
        @ms.handles(torch.rand_like)
        def zeros(self, call):
            return torch.zeros_like(call["input"])

    with NoNoise():
        assert_compiles_to_eager(lambda x: torch.rand_like(x) + x, X)


def test_names_and_changed_arguments_trace():
    class Rewrite(ms.Mode):
        @ms.handles(torch.add)
        def add(self, call):
            return call.proceed(other=call["other"] * 2, alpha=call["alpha"] + 1)

        @ms.handles(F.softmax)
        def softmax(self, call):
            return call.proceed(input=call["input"] * 2, dtype=call["dtype"] or torch.float64)

        @ms.handles(torch.Tensor.reshape)
        def reshape(self, call):
            return call.proceed(shape=(*call["shape"], 1))

        @ms.handles(F.relu)
        def relu(self, call):
            return call.redirect(lambda input, inplace=False: -input)

    def function(x):
        return x + x, torch.add(x, other=x), x.softmax(0), x.reshape(2, 2), x.relu()

    with Rewrite():
        assert_compiles_to_eager(function, X)


def test_a_fallback_and_a_handlers_own_calls_trace():
    class Negate(ms.Mode):
        def fallback(self, call):
            result = call.proceed()
            return -result if call.func is torch.sin else result

    class SineOfOnes(ms.Mode):
        @ms.handles(torch.cos)
        def cos(self, call):
            return torch.sin(torch.ones(4)) + call.proceed()

    with Scale(2), Negate(), SineOfOnes(), Shift(9):
        assert_compiles_to_eager(lambda x: torch.cos(x) + torch.sin(x), X)


def test_descending_into_attention_traces():
    class DoubleInside(Double):
        descend = True

    attention = nn.MultiheadAttention(4, 2)
    x = torch.randn(3, 2, 4)
    bare = attention(x, x, x)[0]
    with ms.device("cpu"), Double(), DoubleInside(), Descending():
        assert not torch.allclose(
            assert_compiles_to_eager(lambda x: attention(x, x, x)[0], x), bare
        )


OUTSIDE = {"mode": Scale(2), "device": ms.device("meta")}


def scope_outside(name):
    scope = OUTSIDE[name]

    def function(x):
        with scope:
            made = torch.ones(4)
        return x + torch.ones(4), made

    return function


def scope_inside(make):
    def function(x):
        with make():
            made = torch.ones(4)
        return x + torch.ones(4), made

    return function


@pytest.mark.parametrize("around", [list, lambda: [ms.device("cpu"), Shift(1), Idle()]])
@pytest.mark.parametrize(
    "function",
    [
        *map(scope_outside, OUTSIDE),
        scope_inside(lambda: Scale(2)),
        scope_inside(lambda: ms.device("meta")),
        scope_inside(lambda: ms.use(Scale(2), below=Shift)),
        scope_inside(lambda: ms.suspend(Shift)),
        scope_inside(ms.suspend_all),
    ],
)
def test_scopes_open_inside_a_compiled_function(function, around):
    with ms.use(*around()):
        assert_compiles_to_eager(function, X)


def test_decorators_and_lookups_trace():
    @ms.device("meta")
    @ms.use(Scale(2), PlainScale(5))
    @ms.isolated
    def helper():
        return torch.ones(ms.find(Scale).factor), torch.zeros(1, device=ms.get_default_device())

    assert_compiles_to_eager(lambda x: (x + 1, *helper()), X)


@pytest.mark.parametrize("make", [lambda: Scale(2), lambda: ms.device("meta"), ms.suspend_all])
@pytest.mark.parametrize("made_inside", [False, True])
def test_a_graph_break_inside_a_scope(make, made_inside):
    scope = make()

    def function(x):
        with make() if made_inside else scope:
            first = torch.ones(4)
            torch._dynamo.graph_break()
            with ms.device("cpu"):
                inner = torch.ones(4)
            second = torch.ones(4)
        return x + torch.ones(4), first, inner, second

    with ms.device("cpu"), Shift(1):
        assert_compiles_to_eager(function, X, fullgraph=False)


@pytest.mark.parametrize("make", [lambda: ms.device("cpu"), Idle, Double, Descending])
def test_a_graph_break_in_a_loop_does_not_mix_functions_up(make):
    def function(x):
        results = []
        for _ in range(2):
            torch._dynamo.graph_break()
            results += [x * 3, x + 3]
        return results

    with make():
        assert_compiles_to_eager(function, X, fullgraph=False)


def test_setting_the_default_breaks_the_graph(either):
    def function(x):
        before = torch.ones(1)
        ms.set_default_device("meta")
        return x + 1, before, torch.ones(1)

    _, before, after = compiled(function, fullgraph=False)[0](X)
    assert (before.device.type, after.device.type) == ("cpu", "meta")
    assert ms.get_default_device().type == "meta"


def assign(x):
    y = x.clone()
    y[0] = 5
    y[1:3] += 1
    return y


AWKWARD = {
    "split": lambda x: x.split(2),
    "unflatten": lambda x: x.unflatten(0, (2, 2)),
    "norm": lambda x: x.norm(),
    "operators": lambda x: (1 - x, 2**x, x**2, x // 2, 3 / x, -x, x > 1, x % 2, abs(x), ~(x > 1)),
    "len": lambda x: x * len(x),
    "iterate": lambda x: [v * 2 for v in x],
    "assign": assign,
    "new_tensor": lambda x: x + x.new_tensor([1.0]),
    "literal": lambda x: x + torch.tensor([1.0, 2.0, 3.0, 4.0]),
    "scalar literal": lambda x: x + torch.tensor(2.0) + torch.as_tensor(3),
    "list of tensors": lambda x: torch.tensor([x[0], x[1]]),
    "as_tensor": lambda x: torch.as_tensor(x) + torch.asarray(x),
    "constant item": lambda x: x[: torch.tensor(2).item()],
    "type": lambda x: x.type(torch.float64).type_as(x).to("cpu").float(),
    "sizes": lambda x: x.view(x.size(0), x.dim(), x.numel() // x.shape[0]).T,
    "normal": lambda x: x + torch.normal(0.0, 0.0, (4,)),
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("make", [lambda: ms.device("cpu"), Descending])
def test_what_compiles_bare_compiles_under_our_layers(name, make):
    with make():
        assert_compiles_to_eager(AWKWARD[name], X, backend="eager")


def test_higher_order_code_sees_the_modes():
    class Tripled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + torch.ones(4)

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.ones(4)

    def gradient(function):
        x = X.clone().requires_grad_()
        with Idle(), Scale(3), Idle():
            y = function(x)
        return y, torch.autograd.grad(y.sum(), x)

    fast, counter = compiled(lambda x: Tripled.apply(x))
    torch.testing.assert_close(gradient(fast), gradient(Tripled.apply))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("run", "mode", "backend"),
    [
        *((run, Scale, backend) for run in (ms.checkpoint, checkpoint) for backend in BACKENDS),
        # Under the "eager" backend, torch applies any plain mode a second time.
        *((ms.checkpoint, PlainScale, backend) for backend in ("aot_eager", "inductor")),
    ],
)
def test_a_compiled_checkpoint_keeps_the_modes(run, mode, backend, installed):
    def function(x):
        return run(lambda t: t * torch.ones(4), x, use_reentrant=False)

    fast, counter = compiled(function, backend)
    x = X.clone().requires_grad_()
    with ms.device("cpu"), Shift(1), mode(3):
        y = fast(x)
    y.sum().backward()
    assert torch.equal(y, X * 6)
    assert torch.equal(x.grad, torch.full((4,), 6.0))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_has_each_mode_in_the_program_once(strict):
    if strict and torch.__version__.startswith("2.11"):
        pytest.skip("on torch 2.11, strict export applies a mode twice")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x):
            return self.linear(x * 3) + torch.ones(4)

    model = Model()
    with ms.device("cpu"), Double(), Scale(5):
        expected = model(X)
        program = torch.export.export(model, (X,), strict=strict)
    torch.testing.assert_close(program.module()(X), expected)


def test_an_fx_graph_that_the_user_runs_is_not_taken_for_a_compiled_one():
    traced = torch.fx.symbolic_trace(lambda x: x * 3)
    with Double():
        assert_compiles_to_eager(lambda x: x * 3, X)
        result = traced(X)
    assert torch.equal(result, X * 6)


def test_an_unrelated_mode_is_shown_no_more_than_torch_shows_it():
    class Unrelated(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 0 if func is torch.randn_like else result

    with Double(), ms.modes.DefaultDtype(torch.float64):
        compiled(lambda x: torch.randn_like(x))[0](X)
    listed = torch._dynamo.variables.torch.get_overridable_functions
    assert listed() == listed.__wrapped__()
    with Unrelated():
        result = compiled(lambda x: torch.randn_like(x))[0](X)
    assert result.any() == (torch.randn_like not in listed())


def test_a_graph_with_a_hidden_function_is_not_reused_under_a_mode_that_handles_it():
    class NoNoise(ms.Mode):
        @ms.handles(torch.rand_like)
        def zeros(self, call):
            return torch.zeros_like(call["input"])

    fast, _ = compiled(lambda x: torch.rand_like(x))
    for mode, is_random in [(Idle(), True), (NoNoise(), False)]:
        with mode:
            result = fast(X)
        assert result.any() == is_random
