"""For each entry point that has a gate, every observer sees what it sees without the gates.

The arguments are made up from the schemas. No kernel could take them, so a dispatch mode ends each
call at its first operator.
"""

import functools
import inspect
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FunctionType
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import modestack as ms
from helpers.native import hops, idle_stack, outcome
from modestack._dispatch.device_mode import WATCHED
from modestack._torch import entry_points

TENSOR = object()
VALUES = {
    **dict.fromkeys(("int", "SymInt", "number", "complex"), 1),
    "Tensor": TENSOR,
    "float": 1.0,
    "bool": False,
    "str": "a",
    "Device": "cpu",
    "ScalarType": torch.float32,
    "Layout": torch.strided,
    "MemoryFormat": torch.contiguous_format,
    "Stream": torch.Stream("cpu"),
}
# For methods and operators whose binding follows no schema.
GUESSES = [(TENSOR,), (TENSOR, TENSOR), (TENSOR, 1), (1,), ("a",), (), (TENSOR, [1]), (1, 1)]


class Case(NamedTuple):
    target: Callable
    shown: Callable
    args: tuple
    kwargs: dict

    def run(self, cls=Tensor):
        def make(value):
            if isinstance(value, list):
                return [make(item) for item in value]
            return Tensor._make_subclass(cls, ONES) if value is TENSOR else value

        return self.target(*map(make, self.args), **{k: make(v) for k, v in self.kwargs.items()})


ONES = torch.ones(1, 1)


def value_of(kind):
    if isinstance(kind, torch.OptionalType):
        return value_of(kind.getElementType())
    if isinstance(kind, torch.ListType):
        return [value_of(kind.getElementType())]
    return VALUES.get(str(kind))


def arguments_for(name):
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
        needed = [a for a in schema.arguments if not a.has_default_value()]
        args = tuple(value_of(a.real_type) for a in needed if not a.kwarg_only)
        kwargs = {a.name: value_of(a.real_type) for a in needed if a.kwarg_only}
        yield args, kwargs
        yield args, {}
        if TENSOR in args[1:]:  # A method takes `self` first, wherever its schema has it.
            yield (TENSOR, *args[: args.index(TENSOR)], *args[args.index(TENSOR) + 1 :]), kwargs
    for args in GUESSES:
        yield args, {}


class Reached(Exception):
    pass


def describe(func, types, args, kwargs):
    def kinds(value):
        return [kinds(v) for v in value] if isinstance(value, list | tuple) else type(value)

    return func, types, kinds(args), kwargs and {k: kinds(v) for k, v in kwargs.items()}


class Plain(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        seen.append(("plain", *describe(func, types, args, kwargs)))
        raise Reached


class Fallback(ms.Mode):
    def fallback(self, call):
        seen.append(("fallback", *describe(call.func, None, call.args, call.kwargs)))
        raise Reached


class Subclass(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        seen.append(("subclass", *describe(func, types, args, kwargs)))
        raise Reached


class EndsTheCall(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        depth = torch._C._len_torch_function_stack()
        seen.append(("operator", depth, *describe(func, types, args, kwargs)))
        raise Reached


seen = []


def handler_of(functions):
    def can_be_handled(func):
        try:
            return bool(ms.handles(func))
        except (TypeError, ValueError):
            return False

    class Handler(ms.Mode):
        @ms.handles(*filter(can_be_handled, functions))
        def handle(self, call):
            seen.append(("handler", *describe(call.func, None, call.args, call.kwargs)))
            raise Reached

    return Handler()


def shown_by_torch(case):
    seen.clear()
    with Plain(), suppress(Exception):
        case.run()
    return seen[0][1] if seen else None


def python_functions():
    """Those that call the `handle_torch_function` of a module in which it is rebound."""
    namespaces = [vars(module) for module in entry_points.PYTHON_MODULES]
    for func in (f for namespace in (*namespaces, vars(Tensor)) for f in [*namespace.values()]):
        is_theirs = type(func) is FunctionType and any(func.__globals__ is n for n in namespaces)
        if is_theirs and "handle_torch_function" in func.__code__.co_names:
            yield func


@functools.cache
def cases():
    """The calls, and the gated functions for which no call was found that reaches a mode."""
    found, unreached = [], []
    mark = torch.ops.profiler._record_function_enter_new("a")
    for target, shown, _, name in entry_points.functions():
        own = {"_set_grad_enabled": [((False,), {})], "_record_function_exit": [((mark,), {})]}
        tries = (Case(target, shown, *given) for given in own.get(name) or arguments_for(name))
        case = next(filter(shown_by_torch, tries), None)
        (found if case else unreached).append(case or name)
    for _, get, set_ in entry_points.properties():
        found.append(Case(get, get, (TENSOR,), {}))
        if set_:
            value = False if get.__self__.__name__ == "requires_grad" else TENSOR
            found.append(Case(set_, set_, (TENSOR, value), {}))
    found.append(Case(lambda x: x[0], Tensor.__getitem__, (TENSOR,), {}))
    found.append(Case(_assign, Tensor.__setitem__, (TENSOR,), {}))
    for func in python_functions():
        needed = func.__code__.co_argcount - len(func.__defaults__ or ())
        needed += bool(func.__code__.co_flags & inspect.CO_VARARGS)
        case = Case(func, None, (TENSOR,) * needed, {})
        if shown := shown_by_torch(case):
            found.append(case._replace(shown=shown))
    return found, unreached


def _assign(x):
    x[0] = 1


@pytest.fixture(autouse=True)
def _quiet():
    ms.uninstall()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases()
        yield


def sweep(native, above=(), below=(), cls=Tensor):
    found = []
    with ExitStack() as stack:
        # Inference mode shows a dispatch mode even the operators that are made of others.
        for scope in (torch.inference_mode(), *below, idle_stack(native), *above, EndsTheCall()):
            stack.enter_context(scope)
        for _ in range(2):  # By the second round, the group knows every function that it passes.
            found = []
            for case in cases()[0]:
                seen.clear()
                result = outcome(case.run, cls)
                error = result if type(result) is tuple and len(result) == 3 else None
                found.append((case.target, [*seen], re.sub("0x[0-9a-f]+", "", str(error))))
    return found


def test_each_gate_asks_about_the_function_that_torch_shows():
    found, unreached = cases()
    assert len(found) > 1800
    assert unreached == []
    assert [case for case in found if shown_by_torch(case) != case.shown] == []


@pytest.mark.parametrize(
    "observer",
    ["operator", "plain", "plain below", "fallback", "subclass", "handler 0", "handler 1"],
)
def test_an_observer_sees_the_same_of_each_entry_point(observer):
    kind, _, which = observer.partition(" ")
    options = {}
    if kind == "handler":
        options["above"] = [handler_of([c.shown for c in cases()[0][int(which) :: 2]])]
    elif kind == "subclass":
        options["cls"] = Subclass
    elif kind != "operator":
        options[which or "above"] = [Plain() if kind == "plain" else Fallback()]
    without, gated = sweep(False, **options), sweep(True, **options)
    assert [(a, b) for a, b in zip(without, gated, strict=True) if a != b] == []
    noticed = sum(any(sight[0] == kind for sight in sights) for _, sights, _ in gated)
    assert noticed > len(gated) * (0.45 if kind == "handler" else 0.85)


def test_no_call_that_nobody_wants_reaches_a_mode():
    def run(case):
        with suppress(Exception):
            case.run()

    # A stream is not among the types of which a gate is sure that they parse without Python.
    direct = [c for c in cases()[0] if c.shown not in (*WATCHED, Tensor.record_stream)]
    with torch.inference_mode(), idle_stack(True), EndsTheCall():
        assert [c.target for c in direct if hops(functools.partial(run, c))] == []
