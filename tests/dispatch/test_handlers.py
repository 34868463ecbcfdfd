"""Writing a mode: variants, names, inheritance and mistakes."""

import gc
import operator
import traceback
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

import modestack as ms
from helpers.sample_modes import Idle, PlainScale, Scale, Shift, Spy, lands_on, modes_on, raw_stack

aten = torch.ops.aten
X = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
Y = torch.tensor([[5.0, 6.0], [7.0, 8.0]])
I = torch.tensor([0, 1])  # noqa: E741


def handling(func, handler):
    class Made(ms.Mode):
        @ms.handles(func)
        def handle(self, call):
            return handler(call)

    return Made()


SAME = {
    torch.add: [
        lambda: torch.add(X, Y),
        lambda: torch.add(input=X, other=Y),
        lambda: X.add(Y),
        lambda: X + Y,
        lambda: 1 + X,
        lambda: aten.add(X, Y),
        lambda: aten.add.Tensor(X, Y),
        lambda: torch.add(X, Y, out=Y.clone()),
    ],
    F.relu: [
        lambda: F.relu(X),
        lambda: torch.relu(input=X),
        lambda: X.relu(),
        lambda: torch.nn.ReLU(inplace=True)(X.clone()),
    ],
    Tensor.add_: [lambda: X.clone().add_(1), lambda: operator.iadd(X.clone(), 1)],
    torch.pow: [lambda: X**2, lambda: X.pow(2)],
    Tensor.__truediv__: [lambda: X / 2, lambda: torch.divide(X, 2), lambda: X.true_divide(2)],
    torch.eq: [lambda: X == Y],
    torch.bitwise_and: [lambda: I & I, lambda: 1 & I],
    torch.floor_divide: [lambda: X // 2],
    torch.matmul: [lambda: X @ Y, lambda: torch.linalg.matmul(X, Y)],
    torch.concat: [lambda: torch.cat([X]), lambda: torch.concatenate([X])],
    torch.clamp_: [lambda: X.clone().clip_(0)],
    torch.special.expit: [lambda: F.sigmoid(X), lambda: X.sigmoid()],
    F.sigmoid: [lambda: F.sigmoid(X), lambda: torch.sigmoid(X)],
    F.softmax: [lambda: X.softmax(0), lambda: torch.special.softmax(X, 0)],
    F.max_pool1d: [lambda: torch.max_pool1d(X, 1), lambda: F.max_pool1d(X, 1)],
    F.cross_entropy: [lambda: aten.cross_entropy_loss(X, I)],
    torch.split: [lambda: X.split(1), lambda: aten.split(X, 1)],
    torch.unique: [lambda: X.unique()],
    Tensor.shape: [lambda: X.shape],
    Tensor.T: [lambda: X.T],
}
DIFFERENT = {
    torch.add: [lambda: X.clone().add_(1), lambda: X - Y],
    torch.sub: [lambda: 1 - X],
    F.relu: [lambda: torch.relu_(X.clone())],
    Tensor.unfold: [lambda: F.unfold(X[None], 1)],
    torch.diagonal: [lambda: torch.linalg.diagonal(X)],
    torch.adaptive_max_pool1d: [lambda: F.adaptive_max_pool1d(X, 1)],
    Tensor.uniform_: [lambda: torch.nn.init.uniform_(X.clone())],
    Tensor.shape: [lambda: X.dtype],
}


@pytest.mark.parametrize(("table", "taken"), [(SAME, True), (DIFFERENT, False)])
def test_a_handler_takes_every_variant_of_its_function_and_nothing_else(table, taken):
    for func, calls in table.items():
        for index, call in enumerate(calls):
            with handling(func, lambda call: "taken"):
                result = call()
            assert isinstance(result, str) == taken, (func, index)


def test_a_custom_op_can_be_handled_by_any_of_its_names():
    @torch.library.custom_op("modestack_tests::shift", mutates_args=())
    def shift(x: Tensor, by: float = 1.0) -> Tensor:
        return x + by

    packet = torch.ops.modestack_tests.shift
    for func in (shift, packet, packet.default):
        with handling(func, lambda call: call.proceed(by=call["by"] * 10)):
            results = shift(X), packet(X, 2.0), packet.default(x=X, by=3.0)
        assert [r[0, 0] for r in results] == [11, 21, 31]


MEAN, VAR, WEIGHT, BIAS = (torch.full((2,), float(n)) for n in range(1, 5))
MASK = X > 0
NAMES = [
    (torch.add, lambda: X + Y, {"input": X, "self": X, "other": Y, "alpha": 1, "out": None}),
    (torch.add, lambda: aten.add.out(X, Y, out=Y), {"out": Y}),
    (torch.where, lambda: X.where(MASK, Y), {"condition": MASK, "input": X, "other": Y}),
    (Tensor.where, lambda: torch.where(MASK, X, Y), {"condition": MASK, "self": X, "other": Y}),
    (F.embedding, lambda: torch.embedding(X, I), {"input": I, "weight": X, "padding_idx": None}),
    (torch.embedding, lambda: F.embedding(I, X), {"indices": I, "weight": X, "padding_idx": -1}),
    (
        F.batch_norm,
        lambda: torch.batch_norm(X, WEIGHT, BIAS, MEAN, VAR, False, 0.1, 1e-5, False),
        {"weight": WEIGHT, "bias": BIAS, "running_mean": MEAN, "running_var": VAR},
    ),
    (torch.batch_norm, lambda: F.batch_norm(X, MEAN, VAR), {"running_mean": MEAN, "weight": None}),
    (F.dropout, lambda: torch.dropout(X, 0.2, False), {"training": False, "inplace": False}),
    (F.mse_loss, lambda: aten.mse_loss(X, Y, 2), {"reduction": "sum"}),
    (aten.mse_loss, lambda: F.mse_loss(X, Y, reduction="none"), {"reduction": 0}),
    (F.relu, lambda: F.relu(X, inplace=True), {"inplace": True}),
    (F.linear, lambda: F.linear(X, weight=Y), {"weight": Y, "bias": None}),
    (torch.transpose, lambda: X.swapaxes(axis0=1, axis1=0), {"dim0": 1, "dim1": 0}),
    (torch.det, lambda: torch.linalg.det(A=X), {"input": X}),
    (torch.sum, lambda: X.sum(), {"dim": None, "keepdim": False}),
    (torch.sum, lambda: X.sum(axis=1, keepdims=True), {"dim": 1, "keepdim": True}),
    (torch.max, lambda: X.max(Y), {"other": Y, "dim": None}),
    (torch.max, lambda: X.max(1), {"other": None, "dim": 1}),
    (torch.std, lambda: X.std(False), {"unbiased": False, "dim": None}),
    (torch.std, lambda: X.std(0), {"dim": 0}),
    (torch.arange, lambda: torch.arange(5), {"start": 0, "end": 5, "step": 1}),
    (torch.arange, lambda: torch.arange(2, 5), {"start": 2, "end": 5}),
    (torch.zeros, lambda: torch.zeros(2, 3), {"size": (2, 3), "requires_grad": False}),
    (torch.randperm, lambda: torch.randperm(2), {"dtype": torch.int64}),
    (Tensor.view, lambda: X.view(4), {"size": (4,)}),
    (Tensor.view, lambda: X.view(torch.int32), {"dtype": torch.int32}),
    (Tensor.to, lambda: X.to(torch.int32), {"dtype": torch.int32, "device": None}),
    (Tensor.to, lambda: X.to("meta"), {"dtype": None, "device": "meta"}),
    (torch.tensor, lambda: torch.tensor(3), {"data": 3, "dtype": None}),
    (torch.split, lambda: X.split(1), {"tensor": X, "split_size_or_sections": 1, "dim": 0}),
    (torch.add, lambda: torch.add(X, 2, Y), {"input": X, "alpha": 2, "other": Y}),
    (Tensor.addmm, lambda: X.addmm(2, 3, Y, X), {"beta": 2, "alpha": 3, "mat1": Y, "self": X}),
    (torch.embedding, lambda: F.embedding(I, X, -1), {"padding_idx": 1}),
    (torch.unique, lambda: X.unique(), {"input": X}),
    (torch.pow, lambda: X**2, {"input": X, "exponent": 2}),
    (torch.polygamma, lambda: X.polygamma(2), {"n": 2, "input": X}),
    (Tensor.shape, lambda: X.shape, {"self": X}),
]


@pytest.mark.parametrize(("func", "make_call", "expected"), NAMES)
def test_arguments_go_by_the_names_of_the_handled_function(func, make_call, expected):
    with handling(func, lambda call: {name: call[name] for name in expected}):
        found = make_call()
    for name, value in expected.items():
        assert found[name] is value if isinstance(value, Tensor) else found[name] == value, name


CHANGES = [
    (torch.add, lambda: X + X, {"other": Y, "alpha": 2}, X + 2 * Y),
    (torch.add, lambda: aten.add(self=X, other=X), {"input": Y}, Y + X),
    (torch.where, lambda: X.where(MASK, 0), {"input": Y}, torch.where(MASK, Y, 0)),
    (F.embedding, lambda: torch.embedding(X, I), {"weight": Y}, Y),
    (F.embedding, lambda: torch.embedding(Y.clone(), I), {"max_norm": 1.0}, F.normalize(Y)),
    (F.mse_loss, lambda: aten.mse_loss(X, Y), {"reduction": "none"}, (X - Y) ** 2),
    (F.relu, lambda: X.relu(), {"inplace": False}, X.relu()),
    (Tensor.to, lambda: X.to(torch.half), {"device": "meta"}, X.to("meta", torch.half)),
    (torch.sort, lambda: X.sort(0, True), {"stable": True}, X.sort(0, True)),
    (torch.sum, lambda: X.sum(), {"dim": 0}, X.sum(0)),
    (torch.sum, lambda: X.sum(axis=1), {"dim": 0}, X.sum(0)),
    (torch.zeros, lambda: torch.zeros(2, 3), {"size": (1,)}, torch.zeros(1)),
    (torch.zeros, lambda: torch.zeros(2), {"size": ()}, torch.zeros(())),
    (torch.arange, lambda: torch.arange(5), {"start": 3}, torch.arange(3, 5)),
    (torch.arange, lambda: torch.arange(5), {"step": 2}, torch.arange(0, 5, 2)),
    (torch.ones, lambda: torch.ones(1), {"dtype": torch.int8}, torch.ones(1, dtype=torch.int8)),
]


@pytest.mark.parametrize(("func", "make_call", "changes", "expected"), CHANGES)
def test_proceed_changes_arguments_by_those_names(func, make_call, changes, expected):
    with handling(func, lambda call: call.proceed(**changes)):
        result = make_call()
    torch.testing.assert_close(result, expected)


def test_redirect_calls_in_the_handled_functions_signature():
    def replacement(input, weight, padding_idx=None):
        return weight[input] * 2

    with handling(F.embedding, lambda call: call.redirect(replacement)):
        result = torch.embedding(Y, I)
    assert torch.equal(result, Y * 2)
    x = X.clone()
    with handling(torch.relu, lambda call: call.redirect(torch.neg)):
        assert F.relu(x, inplace=True) is x
    assert torch.equal(x, -X)
    with handling(torch.embedding, lambda call: call.redirect(torch.embedding)):
        with pytest.raises(ValueError, match="has no argument max_norm"):
            F.embedding(I, Y.clone(), max_norm=1.0)


def test_redirect_covers_properties_and_ignores_private_arguments():
    with handling(Tensor.T, lambda call: call.redirect(lambda tensor: "taken")):
        assert X.T == "taken"
    with handling(torch.softmax, lambda call: call.redirect(lambda input, dim, dtype: dim)):
        assert torch.nn.Softmax(1)(X) == 1


def test_a_call_is_as_the_caller_wrote_it():
    with handling(torch.add, lambda call: call):
        call = X.add(other=2)
    assert (call.func, call.args, call.kwargs) == (Tensor.add, (X,), {"other": 2})


def test_subclasses_inherit_and_override_handlers():
    class ByName(Scale):
        def scale(self, call):
            return super().scale(call) + 1

    class ByFunction(Scale):
        @ms.handles(torch.ones)
        def other(self, call):
            return call.proceed() * 7

    class Moved(Scale):
        @ms.handles(torch.zeros)
        def scale(self, call):
            return call.proceed() + 5

    class Both(Shift, Moved):
        pass

    for mode, ones, zeros in [
        (ByName(3), 4, 0),
        (ByFunction(), 7, 0),
        (Moved(), 1, 5),
        (Both(), 2, 5),
    ]:
        with mode:
            results = torch.ones(1), torch.zeros(1)
        assert results == (ones, zeros)


def test_fallback_takes_only_what_no_handler_takes():
    class Both(Spy, Scale):
        factor = 3

    with Both() as mode:
        torch.ones(1).sin()
    assert mode.seen == [Tensor.sin]


def test_a_mode_with_its_own_torch_function_stays_out_of_a_group():
    class Old(ms.Mode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return "own"

    with Idle(), Old(), Idle():
        assert X.sin() == "own"


@pytest.mark.parametrize(
    "func",
    [
        *(torch.from_numpy, torch.frombuffer, torch.range, torch.manual_seed, len),
        *(torch.nn.init.xavier_uniform_, torch.is_grad_enabled),
        *(torch.nn.Parameter, torch.Generator, torch.Tensor, torch.nn.Linear),
    ],
)
def test_handling_what_no_mode_can_see_fails_early(func):
    with pytest.raises(TypeError, match=rf"no mode can see .*{func.__name__}"):
        handling(func, None)


def test_handles_without_parentheses_fails_early():
    with pytest.raises(TypeError, match="no mode can see"):
        ms.handles(lambda self, call: None)
    with pytest.raises(TypeError, match="needs the functions"):
        ms.handles()


def test_two_handlers_for_one_function_fail_early():
    with pytest.raises(TypeError, match=r"Twice.a and Twice.b both handle F.relu.*Tensor.relu"):

        class Twice(ms.Mode):
            @ms.handles(F.relu)
            def a(self, call): ...

            @ms.handles(Tensor.relu)
            def b(self, call): ...


@pytest.mark.parametrize("handler", [lambda call: call["wieght"], lambda call: call.proceed(w=1)])
def test_an_unknown_name_lists_the_valid_ones(handler):
    with handling(F.linear, handler), pytest.raises(KeyError, match="input, weight, bias"):
        F.linear(X, Y)


def test_an_operator_does_not_swallow_an_unknown_name():
    with handling(torch.eq, lambda call: call["othr"]), pytest.raises(KeyError, match="other"):
        X == Y  # noqa: B015


def test_a_static_method_can_be_a_handler():
    class Static(ms.Mode):
        @staticmethod
        @ms.handles(torch.sin)
        def sin(call):
            return "taken"

    with Static():
        assert X.sin() == "taken"


def test_a_handler_that_raises_leaves_the_stack_whole_and_a_useful_traceback():
    def broken(call):
        with ms.device("meta"), Idle():
            raise OSError

    with ms.device("cpu"), Scale(), handling(torch.ones, broken), PlainScale(), Shift():
        before = raw_stack()
        with pytest.raises(OSError) as caught:
            torch.ones(1)
        assert raw_stack() == before
    frames = [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert (frames[0][:14], frames[-1]) == ("test_a_handler", "broken")


def test_a_handler_sees_only_the_layers_below_and_may_open_scopes():
    def handler(call):
        seen.append((modes_on(), lands_on(), torch.ones(1, device="cpu").item()))
        with Shift(10), ms.device("cpu"):
            inner = torch.ones(1)
        with ms.suspend_all():
            return call.proceed() + inner

    seen = []
    with ms.device("meta"), Scale(2) as low, handling(torch.sin, handler), Shift(100):
        result = torch.sin(X)
    assert seen == [([low], "meta", 2)]
    assert torch.equal(result, X.sin() + 12)


def test_a_suspension_inside_a_handler_does_not_bring_the_handlers_layer_back():
    def handler(call):
        with ms.suspend_all():
            ms.stack()
        return modes_on()

    with PlainScale() as below, handling(torch.sin, handler):
        assert X.sin() == [below]


def test_a_handler_may_set_the_default_and_enable_a_mode():
    def handler(call):
        ms.set_default_device("meta")
        return ms.enable(enabled)

    enabled = Idle()
    with Scale() as low, handling(torch.sin, handler) as high:
        handle = X.sin()
        assert (modes_on(), lands_on()) == ([enabled, low, high], "meta")
    handle.remove()
    assert modes_on() == []


def test_a_handler_cannot_remove_its_own_layer():
    handle = ms.enable(handling(torch.sin, lambda call: handle.remove()))
    with pytest.raises(ms.StackError, match="after the call has returned"):
        X.sin()
    handle.remove()
    assert raw_stack() == []


@pytest.mark.parametrize("look_up", [lambda w: F.embedding(I, w), lambda w: torch.embedding(w, I)])
def test_a_negative_padding_index_means_the_same_in_every_variant(look_up):
    ours, theirs = (torch.ones(2, 2, requires_grad=True) for _ in range(2))
    with handling(F.embedding, lambda call: call.proceed(padding_idx=-1)):
        look_up(ours).sum().backward()
    F.embedding(I, theirs, padding_idx=-1).sum().backward()
    assert torch.equal(ours.grad, theirs.grad)


class ReadsByName(ms.Mode):
    def fallback(self, call):
        return call["x"]


def test_a_closure_that_reaches_a_handler_is_not_kept_alive():
    def make(held):
        def function(x):
            if has_torch_function((x,)):
                return handle_torch_function(function, (x,), x)
            return x + held

        return function

    held = torch.ones(1)
    function, alive = make(held), weakref.ref(held)
    with ReadsByName():
        assert function(X) is X
    del function, held
    gc.collect()
    assert alive() is None


def test_an_unhashable_callable_reaches_a_handler():
    class Unhashable:
        __hash__ = None

        def __call__(self, x): ...

    assert ReadsByName().__torch_function__(Unhashable(), (), (X,)) is X
