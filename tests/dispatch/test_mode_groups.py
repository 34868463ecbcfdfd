"""Grouped and descending layers, against the same layers written as plain modes."""

import contextlib
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

import modestack as ms
from helpers.sample_modes import Descending, Idle, PlainScale, PlainSpy, Scale, Spy, raw_stack

X = torch.tensor([1.0, -2.0, 3.0])
FUNCTIONS = [torch.sin, torch.cos, F.softsign, F.tanhshrink, torch.ones]


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        LOG.append(("subclass", func))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {})) if func is not torch.cos else X.exp()


LOG = []


def behave(name, how, func, args, proceed):
    LOG.append((name, func))
    if how == "scale":
        return proceed() * (name + 2)
    if how == "twice":
        return proceed() + proceed()
    if how == "others":
        return proceed() + torch.sin(X) + F.softsign(X) + torch.ones(3)
    if how == "decline" and func is torch.cos and type(args[0]) is Tagged:
        return NotImplemented
    if how == "scope":
        with PlainScale(2):
            return proceed()
    return X + name if how == "replace" else proceed()


def as_mode(name, how, functions):
    class Ours(ms.Mode):
        @ms.handles(*functions)
        def handle(self, call):
            return behave(name, how, call.func, call.args, call.proceed)

    return Ours()


def as_plain(name, how, functions):
    class Theirs(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            def proceed():
                return func(*args, **(kwargs or {}))

            return behave(name, how, func, args, proceed) if func in functions else proceed()

    return Theirs()


def outcome(modes, device):
    tagged = X.as_subclass(Tagged)
    LOG.clear()
    with contextlib.ExitStack() as stack:
        for mode in [device, *modes]:
            stack.enter_context(mode)
        results = [f(x) for f in FUNCTIONS[:-1] for x in (X, tagged)] + [torch.ones(3)]
    log = list(LOG)
    return [result.tolist() for result in results], log


@pytest.mark.parametrize("seed", range(6))
def test_any_stack_behaves_as_the_same_plain_modes(seed):
    rng = random.Random(seed)
    hows = ["scale", "twice", "others", "decline", "scope", "replace", "pass"]
    for _ in range(25):
        specs = [(i, rng.choice(hows), rng.sample(FUNCTIONS, 2)) for i in range(rng.randint(1, 5))]
        device = rng.choice([contextlib.nullcontext(), ms.device("cpu")])
        expected = outcome([as_plain(*spec) for spec in specs], contextlib.nullcontext())
        mixed = [rng.choice([as_mode, as_mode, as_plain])(*spec) for spec in specs]
        assert outcome(mixed, device) == expected, specs
        for _ in range(2):
            mixed.insert(rng.randint(0, len(mixed)), Descending())
            assert outcome(mixed, device) == expected, specs


def test_adjacent_modes_share_one_entry_and_others_stay_themselves():
    plain = PlainScale()
    with ms.device("cpu"), ms.use(*[Idle() for _ in range(8)], plain), Idle(), Idle():
        assert len(raw_stack()) == 4
        assert raw_stack()[2] is plain


def test_a_call_that_no_layer_handles_enters_python_once():
    calls = []

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name == "__torch_function__":
            calls.append(frame)

    with ms.device("cpu"), ms.use(*[Scale() for _ in range(8)]), Descending():
        sys.setprofile(profile)
        X + X
        sys.setprofile(None)
    assert len(calls) == 1


def attend():
    torch.manual_seed(0)
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 1, 4)
    return lambda: attention(x, x, x, need_weights=False)[0]


def test_only_descending_layers_see_inside_a_python_function():
    run = attend()
    expected = run()
    layers = [PlainSpy(), Spy(), Spy(descend=True), PlainSpy(), Spy(descend=True), Spy()]
    with ms.use(*layers):
        result = run()
    assert torch.equal(result, expected)
    for layer in layers:
        descends = getattr(layer, "descend", False)
        assert layer.seen.count(F.multi_head_attention_forward) == 1
        assert layer.seen.count(F.linear) == 2 * descends
        assert layer.seen.count(F.scaled_dot_product_attention) == descends


def test_a_mode_does_not_descend_into_a_call_that_it_handled():
    class Counting(Spy):
        @ms.handles(F.multi_head_attention_forward)
        def attention(self, call):
            return call.proceed()

    run = attend()
    with Counting(descend=True) as handled, Spy(descend=True) as other:
        run()
    assert (F.linear in handled.seen, F.linear in other.seen) == (False, True)


def test_a_descending_mode_does_not_see_what_lower_handlers_call():
    class Lower(ms.Mode):
        @ms.handles(F.softsign)
        def softsign(self, call):
            F.tanhshrink(F.softsign(X))
            return call.proceed()

    with Lower(), Spy(descend=True) as spy:
        F.softsign(X)
    assert [f.__name__ for f in spy.seen] == ["softsign", "abs", "add", "div"]


def third_party(x):
    if has_torch_function((x,)):
        return handle_torch_function(third_party, (x,), x)
    return torch.ones(1)


def test_inner_calls_reach_the_device():
    with ms.device("meta"), Descending():
        assert third_party(X).is_meta


def test_descending_reaches_initialisers_and_does_not_loop_on_unflatten():
    with Spy(descend=True) as spy:
        nn.init.uniform_(torch.empty(2))
        X.unflatten(0, (3, 1))
        F.max_pool1d(X[None], 1)
    assert torch.Tensor.uniform_ in spy.seen
    assert torch.max_pool1d in spy.seen
    assert spy.seen.count(torch.Tensor.unflatten) == 1


def test_descending_keeps_the_branch_that_a_flag_picks():
    with Descending():
        assert len(torch.unique(X, return_counts=True)) == 2
        assert len(F.max_pool1d(X[None], 1, return_indices=True)) == 2


def test_descending_follows_a_function_that_is_patched_later(monkeypatch):
    run = attend()
    with Descending():
        run()
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *_: q * float("nan"))
        assert run().isnan().all()


def test_operators_that_return_not_implemented_still_reach_the_other_operand():
    class Other:
        def __radd__(self, other):
            return "radd"

        def __rfloordiv__(self, other):
            return "rfloordiv"

    with ms.device("cpu"), Spy(), Descending(), Spy():
        assert (X + Other(), X // Other(), X == None) == ("radd", "rfloordiv", False)  # noqa: E711
