"""The calls that `check_mode` tries, each in all the ways to write it.

Candidates come from torch's namespaces and schemas. Those that plain torch runs, and that give one
result, are kept, so no list here needs to know what a release of torch accepts.
"""

import ast
import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modestack._torch import schemas
from modestack._torch.names import name_of

# Functions that modes often handle come first, for the checks that have time for only a few.
_COMMON = "relu add mul matmul mm sub div sin exp tanh sigmoid softmax sum mean"
_WITH_ARGUMENTS = """
    F.linear x, y, y[0]
    torch.ones (2, 3)
    torch.zeros (2, 3)
    F.gelu x
    F.silu x
    F.dropout x, 0.5
    F.layer_norm x, (3,)
    F.scaled_dot_product_attention x[None], y[None], y[None]
    torch.randn (2, 3)
    torch.rand (2, 3)
    torch.full (2, 3), 0.5
    torch.empty (0, 3)
    torch.eye 3
    torch.arange 3.0
    torch.linspace 0, 1, 3
    torch.tensor [0.5, 1.5]
    torch.as_tensor [0.5, 1.5]
    torch.ones_like x
    torch.zeros_like x
    torch.cat [x, y], 1
    torch.stack [x, y], 1
    F.leaky_relu x
    F.elu x
    F.softplus x
    F.normalize x
    F.rms_norm x, (3,)
    F.group_norm x, 1
    F.batch_norm x, y[0], y[1].abs()
    F.embedding n, x
    F.cross_entropy x, n
    F.mse_loss x, y
    F.pad x, (1, 1)
    F.conv1d x[None], y[None]
    F.conv2d x[None, None], y[None, None]
    F.max_pool2d x[None], 2
    F.avg_pool2d x[None], 2
    F.interpolate x[None], 6
"""
COMMON = len(_COMMON.split()) + 3  # how many probes to try even if the mode seems to ignore them
# For the functions that are also methods: the first of these that works.
_GUESSES = ("x", "x, y", "x, 1", "x, 0, 1", "x, y, y", "x[None], y[None]", "x, (9,)")
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "pow": "**"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@dataclass(frozen=True)
class Probe:
    """Expressions that mean the same, and the result that plain torch gives for them."""

    forms: tuple[str, ...]
    result: Any
    repeats: bool = True  # false if the result is uninitialised memory, or an address


def operands() -> dict[str, Any]:
    """Fresh values for the names that the expressions use."""
    x = torch.tensor([[0.9, -0.4, 0.2], [-0.7, 0.8, 0.3], [0.1, 0.5, -0.6]])
    y = torch.tensor([[2.0, 1.0, -1.0], [3.0, -2.0, 1.0], [-1.0, 2.0, 4.0]])
    return {"x": x, "y": y, "n": torch.tensor([2, 0, 1])}


@functools.cache
def _namespace() -> dict[str, Any]:
    """A module outside ours, so its calls count as a user's. Torch 2.11's compiler imports it."""
    module = sys.modules["_modestack_probes"] = ModuleType("_modestack_probes")
    vars(module).update(torch=torch, F=F, Tensor=Tensor)
    return vars(module)


def expression_for(func: object) -> str:
    """A name by which the expressions can call `func`, which is added if torch gives it none."""
    name = name_of(func)
    with contextlib.suppress(NameError, AttributeError, SyntaxError):
        if eval(name, _namespace()) is func:
            return name
    name = re.sub(r"\W", "_", name)
    while _namespace().setdefault(name, func) is not func:
        name += "_"
    return name


def function_of(source: str) -> Any:
    """A new function each time, so that `torch.compile` has nothing cached for it."""
    return eval(f"lambda x, y, n: {source}", _namespace())


def same(first: object, second: object) -> bool:
    if isinstance(first, Exception) or isinstance(second, Exception):
        return type(first) is type(second)
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except AssertionError:
        return False
    except (TypeError, ValueError, RuntimeError):  # not numbers or tensors that torch can compare
        return repr(first) == repr(second)
    return True


def _keywords(func: Any) -> Iterator[list[str]]:
    if inspect.isfunction(func):
        with contextlib.suppress(ValueError):  # it wraps a builtin
            yield list(inspect.signature(func).parameters)
    yield ["data"]
    for schema in schemas.schemas(func):
        yield [a.name for a in schema if not a.keyword_only]
    for schema in schemas.schemas(schemas.aten(func.__name__)):
        yield [{"self": "input"}.get(a.name, a.name) for a in schema if not a.keyword_only]


def ways_to_call(callee: str, func: object, source: str) -> Iterator[str]:
    """By position, by keyword, and with only the first argument by position."""
    call: Any = ast.parse(f"f({source})", mode="eval").body
    arguments, rest = list(map(ast.unparse, call.args)), list(map(ast.unparse, call.keywords))
    first = 0
    if callee.startswith("Tensor.") and arguments:
        method = ast.Attribute(call.args[0], callee.removeprefix("Tensor."))
        callee, first = ast.unparse(method), 1
    yield f"{callee}({', '.join(arguments[first:] + rest)})"
    for names in _keywords(func):
        if len(names) >= len(arguments):
            named = [f"{key}={value}" for key, value in zip(names, arguments, strict=False)]
            yield f"{callee}({', '.join(named[first:] + rest)})"
            yield f"{callee}({', '.join(arguments[first:1] + named[1:] + rest)})"


def probe_of(forms: list[str]) -> Probe | None:
    """Those of these expressions that plain torch finds equal to the first, if it runs that one."""
    results = {}
    for form in dict.fromkeys(forms):
        torch.default_generator.manual_seed(0)
        try:
            results[form] = function_of(form)(**operands())
        except Exception:
            if not results:
                return None
    expected = results[forms[0]]
    return Probe(
        (forms[0], *(f for f in list(results)[1:] if same(results[f], expected))), expected
    )


def _probe(prefixes: list[str], name: str, source: str) -> Probe | None:
    forms: list[str] = []
    for prefix in prefixes:
        forms += ways_to_call(f"{prefix}.{name}", getattr(_namespace()[prefix], name), source)
    if name in _OPERATORS:
        forms.append(source.replace(", ", f" {_OPERATORS[name]} "))
    return probe_of(forms)


def _method_probe(name: str) -> Probe | None:
    prefixes = ["torch", "Tensor", *(["F"] if hasattr(F, name) else [])]
    return next(filter(None, (_probe(prefixes, name, guess) for guess in _GUESSES)), None)


@functools.cache
def probes() -> list[Probe]:
    common = _COMMON.split()
    found = [_method_probe(name) for name in common]
    for line in _WITH_ARGUMENTS.strip().splitlines():
        function, source = line.split(maxsplit=1)
        prefix, name = function.split(".")
        found.append(_probe([prefix], name, source))
    for name in dir(Tensor):
        is_public = not name.startswith("_") and not name.endswith("_")
        is_both = callable(vars(torch).get(name)) and callable(getattr(Tensor, name))
        if is_public and is_both and name not in common and schemas.aten(name):
            found.append(_method_probe(name))
    return [probe for probe in found if probe is not None]
