"""`torch.cond` and its kin under modes, against the same work written as plain Python."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import map as map_op
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan
from torch.nn.attention.flex_attention import flex_attention

import modestack as ms
from helpers.sample_modes import PlainScale, Scale, Shift, Spy, raw_stack
from modestack.modes import CheckFinite, DefaultDtype, MetaInit, Record, Replace, SkipInit

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def with_cond(f, x):
    return torch.cond(x.sum() > 0, lambda t: f(t), lambda t: -t, (x,))


def with_while_loop(f, x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda i, t: i < 2, lambda i, t: (i + 1, f(t)), (start, x))[1]


def with_scan(f, x):
    return scan(lambda total, t: (total + f(t), total.clone()), torch.zeros_like(x[0]), x)[0]


def with_associative_scan(f, x):
    return associative_scan(lambda a, b: a + f(b), x[:2], 0, combine_mode="generic")[1]


def with_flex_attention(f, x):
    q = x[None, None]
    return flex_attention(q, q, q, lambda score, *indices: f(score), scale=1.0)[0, 0]


# Each operator, and what it means.
OPERATORS = {
    "cond": (with_cond, lambda f, x: f(x)),
    "nested": (lambda f, x: with_cond(lambda t: with_cond(f, t), x), lambda f, x: f(x)),
    "while_loop": (with_while_loop, lambda f, x: f(f(x))),
    "scan": (with_scan, lambda f, x: f(x).sum(0)),
    "associative_scan": (with_associative_scan, lambda f, x: x[0] + f(x[1])),
    "map": (lambda f, x: map_op(lambda t: f(t), x), lambda f, x: f(x)),
    "flex_attention": (with_flex_attention, lambda f, x: f(x @ x.T).softmax(-1) @ x),
}


def sample(device):
    return torch.linspace(0.1, 0.9, 48, device=device).view(3, 16)


def sine(t):
    return t.sin()


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-3)  # a GPU may use TF32


@pytest.mark.parametrize("name", OPERATORS)
def test_a_body_runs_under_the_handlers_that_can_be_traced(name, ms_device):
    if name == "flex_attention" and ms_device.type not in ("cpu", "cuda", "xpu"):
        pytest.skip("flex_attention refuses other devices")
    run, meaning = OPERATORS[name]
    x = sample(ms_device)
    replace = Replace({torch.sin: torch.cos})
    with ms.device(ms_device), MetaInit(), SkipInit(), CheckFinite(), replace, Record():
        before = raw_stack()
        result = run(sine, x)
        assert raw_stack() == before
    assert_near(result, meaning(torch.cos, x))


@pytest.mark.parametrize("name", ["cond", "while_loop", "flex_attention"])
def test_a_compiled_body_runs_under_the_modes_once(name):
    run, meaning = OPERATORS[name]
    x = sample("cpu")
    fast = torch.compile(lambda x: run(sine, x), backend="aot_eager", fullgraph=True)
    with Replace({torch.sin: lambda input: input.sin() * 2}):
        result = fast(x)
    assert_near(result, meaning(lambda t: t.sin() * 2, x))


@pytest.mark.filterwarnings("ignore:Spy.fallback does not run inside")
def test_factories_in_a_body_follow_the_scopes_of_each_call(ms_device):
    def make():
        return torch.cond(yes, lambda: torch.ones(2), lambda: torch.zeros(2), ())

    yes = torch.tensor(True, device="cpu")
    for scopes, device, dtype, value in [
        ([], "cpu", torch.float32, 1),
        ([DefaultDtype(torch.float64)], "cpu", torch.float64, 1),
        ([ms.device("meta")], "meta", torch.float32, None),
        ([ms.device(ms_device), Scale(3), Spy(), Shift(1)], ms_device.type, torch.float32, 4),
        ([Shift(1), Scale(3)], "cpu", torch.float32, 6),
        ([Shift(1), PlainScale(3)], "cpu", torch.float32, 2),  # as torch has it, for a plain mode
    ]:
        with ms.use(*scopes):
            made = make()
        assert (made.device.type, made.dtype) == (device, dtype)
        assert made.is_meta or made.tolist() == [value, value]
    with ms.device("cpu"), torch.device("meta"):
        assert make().is_meta


@pytest.mark.parametrize("compile", [lambda f: f, torch.compile(backend="aot_eager")])
def test_gradients_reach_what_a_body_closes_over(compile):
    weight, x = torch.tensor(0.7, requires_grad=True), sample("cpu")
    (expected,) = torch.autograd.grad((x * weight).cos().sum(), weight)
    with Replace({torch.sin: torch.cos}), Record() as record:
        compile(lambda x: with_cond(lambda t: (t * weight).sin(), x))(x).sum().backward()
    assert_near(weight.grad, expected)
    assert record.rows["torch.ops.higher_order.cond"].calls == 1


def test_export_has_the_modes_in_a_body_and_does_not_warn(recwarn):
    class Model(torch.nn.Module):
        def forward(self, x):
            return with_cond(sine, x)

    x = sample("cpu")
    with Replace({torch.sin: torch.cos}), Record():
        program = torch.export.export(Model(), (x,))
    assert_near(program.module()(x), x.cos())
    assert not [w for w in recwarn if "side effect" in str(w.message)]


def test_each_call_of_a_nested_compile_region_has_the_modes_that_are_on_around_it():
    region = torch.compiler.nested_compile_region(lambda x: x * torch.ones(16))

    def function(x):
        first = region(x)
        with scale:
            second = region(x)
        return first, second, region(x)

    x, scale = sample("cpu"), Scale(3)
    fast = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_near(fast(x), (x, x * 3, x))
    with Scale(2):
        assert_near(fast(x), (x * 2, x * 6, x * 2))


def test_a_compiled_checkpoint_keeps_a_mode_above_one_with_a_fallback():
    class Passes(ms.Mode):
        def fallback(self, call):
            return call.proceed()

    def function(x):
        return torch.utils.checkpoint.checkpoint(
            lambda t: t * torch.ones(16), x, use_reentrant=False
        )

    x = sample("cpu")
    with Passes(), Scale(3):
        assert_near(torch.compile(function, backend="aot_eager", fullgraph=True)(x), x * 3)


def test_check_finite_blames_the_operator():
    x = sample("cpu")
    with (
        CheckFinite(),
        pytest.raises(FloatingPointError, match=r"cond made NaN.*test_higher"),
    ):
        with_cond(lambda t: (-t).log(), x)


def test_a_fallback_for_the_operator_makes_its_calls_under_the_layers_below():
    class AddOnes(ms.Mode):
        def fallback(self, call):
            result = call.proceed()
            return (result[0] + torch.ones(1),) if str(call.func) == "cond" else result

    x = sample("cpu")
    with Scale(3), AddOnes():
        result = with_cond(sine, x)
    assert_near(result, x.sin() + 3)


class Counts(ms.Mode):
    count = 0

    @ms.handles(torch.sin)
    def counted(self, call):
        self.count += 1
        return call.proceed()

    @ms.handles(torch.tan)
    def doubled(self, call):
        return call.proceed() * 2


class Reads(Counts):
    def counted(self, call):
        return call.proceed() if call["input"].sum().item() < math.inf else None


@pytest.mark.parametrize("cls", [Counts, Reads])
def test_only_the_handler_that_cannot_be_traced_is_left_out_and_it_warns(cls):
    x = sample("cpu")
    with pytest.warns(UserWarning, match=rf"{cls.__name__}\.counted does not run inside"):
        with Scale(3), cls():
            result = with_cond(lambda t: t.tan() + t.sin() + torch.ones(16), x)
    assert_near(result, x.tan() * 2 + x.sin() + 3)


def test_a_fallback_that_cannot_be_traced_warns_unless_it_is_ours(recwarn):
    with Record(), CheckFinite():
        with_cond(sine, sample("cpu"))
    assert not [w for w in recwarn if "does not run inside" in str(w.message)]
    with pytest.warns(UserWarning, match=r"Spy\.fallback does not run inside"), Spy():
        with_cond(sine, sample("cpu"))


def test_torchs_device_scope_reaches_a_body_after_install(installed):
    yes = torch.tensor(True)
    for device in ("meta", "cpu"):
        with torch.device(device):
            made = torch.cond(yes, lambda: torch.ones(2), lambda: torch.zeros(2), ())
        assert made.device.type == device


def test_a_replacement_that_cannot_be_traced_warns():
    seen = []
    with pytest.warns(UserWarning, match=r"Replace\.replace_sin does not run inside"):
        with Replace({torch.sin: lambda input: seen.append(1) or input.cos()}):
            with_cond(sine, sample("cpu"))


def test_a_fault_in_a_body_is_not_cured_by_leaving_a_mode_out():
    x = sample("cpu")
    with DefaultDtype(torch.float64), pytest.raises(Exception, match=r"dtype|Double"):
        with_cond(lambda t: F.linear(t, torch.ones(16, 16)), x)


def test_a_mode_with_its_own_torch_function_sees_only_the_operator():
    class Own(ms.Mode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return -args[0] if func is torch.Tensor.sin else func(*args, **(kwargs or {}))

    x = sample("cpu")
    with Own():
        result = with_cond(sine, x)
    assert_near(result, x.sin())


@pytest.mark.ranks(2)
def test_an_operator_runs_on_a_mesh_and_waits_for_its_operands(ms_mesh):
    device = ms_mesh.device_type
    x, scale = sample(device), torch.ones((), device=device)
    names = ["cond", "flex_attention"] if device in ("cpu", "cuda") else ["cond"]
    for name in names:
        run, meaning = OPERATORS[name]
        with ms.distributed.on_mesh(ms_mesh), ms.distributed.auto_wait():
            with Replace({torch.sin: torch.cos}):
                torch.distributed.all_reduce(scale.fill_(1), async_op=True)
                result = run(lambda t: (t * scale).sin(), x)
        assert_near(result, meaning(lambda t: (t * 2).cos(), x))


@pytest.mark.ranks(2)
def test_random_numbers_in_a_body_agree_across_the_mesh(ms_mesh):
    torch.manual_seed(torch.distributed.get_rank())
    with ms.distributed.on_mesh(ms_mesh):
        drawn = with_cond(torch.rand_like, sample(ms_mesh.device_type))
    first = drawn.clone()
    torch.distributed.broadcast(first, 0)
    assert torch.equal(drawn, first)
