"""Making up a call of each function that a mode handles, whatever that function is.

Each required parameter has a few candidate values, chosen by its type or its name. The first
combination that plain torch accepts is the call. So a custom op needs no entry in any list.
"""

import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator
from types import MethodWrapperType
from typing import Any, NamedTuple

from modestack._torch import schemas
from modestack._torch.function_bodies import definition
from modestack._torch.names import name_of
from modestack.testing._sample_calls import Probe, expression_for, probe_of, same, ways_to_call

_TRIES = 1500  # for one overload of one function

# `{}` is x for the first parameter and y for the others. The tensors of a call mostly have one
# rank, so each way to set the rank is tried for all of them together.
_RANKS = ("{}", "{}[None]", "{}[None, None]", "{}.expand(1, 1, 3, 3, 3)", "{}[0]", "{}.sigmoid()")
_TENSORS = (
    *("n", "y[0].abs()", "y > 0", "n.expand(3, 3)", "n.int() + 1", "torch.zeros(3)", "x[0, 0]"),
    *("x @ x.T + torch.eye(3)", "x[:, :2].contiguous()", "y[:, None]", "torch.complex(x, y)"),
)
_INTEGERS = ("1", "0", "2", "3")
_INTEGER_LISTS = ("(1,)", "(3, 3)", "(1, 1)", "(3,)", "(1, 0)", "(9,)", "(1, 1, 1)", "(3, 3, 3)")
_BY_TYPE = {
    "int": _INTEGERS,
    "SymInt": _INTEGERS,
    "float": ("0.5", "2.0"),
    "number": ("0.5", "2"),
    "bool": ("False", "True"),
    "str": ("'ij->ji'", "'sum'"),
    "ScalarType": ("torch.float64",),
    "Device": ("'cpu'",),
    "List[int]": _INTEGER_LISTS,
    "List[SymInt]": _INTEGER_LISTS,
    "List[float]": ("(0.5, 1.5)",),
    "List[Tensor]": ("[x, y]", "[x[0], y[0]]"),
    "List[Optional[Tensor]]": ("[n]",),
}
_UNTYPED = (*_INTEGERS, "0.5", "(3,)", "(1, 1)", "None", "False", "[x, y]", "'ij->ji'")
_FOR_NO_SIGNATURE = ("x", "x, y", "x, 0", "x, 0, y[0]", "x, torch.float64", "[0.5, 1.5]")

# Functions whose arguments depend on one another too much to be guessed.
_KNOWN = {
    "Tensor.backward": "x.detach().requires_grad_().sum()",
    "torch.autograd.backward": "x.detach().requires_grad_().sum()",
    "torch.autograd.grad": "[(leaf := x.detach().requires_grad_()).sum()], [leaf]",
    "torch.einsum": "'ij,jk->ik', x, y",
    "torch.stft": "x.flatten(), 4, return_complex=True",
    "torch.istft": "torch.complex(x, y), 4",
    "torch.sparse_compressed_tensor": "[0, 3], n, x[0], layout=torch.sparse_csr",
    "F.fractional_max_pool2d": "x[None], 2, 1",
    "F.fractional_max_pool3d": "x.expand(1, 3, 3, 3), 2, 1",
    "F.max_unpool2d": "x[None], n.expand(1, 3, 3), 2",
    "F.max_unpool3d": "x[None, None], n.expand(1, 1, 3, 3), 2",
    "F.affine_grid": "x[None, :2], (1, 1, 3, 3)",
    "F.fold": "x[None], (3, 3), (1, 3)",
    "F.interpolate": "x[None], 6",
    "F.multi_head_attention_forward": (
        "x, y, y, 3, 1, y.repeat(3, 1), None, None, None, False, 0.0, y, None"
    ),
}
_UNREPEATABLE = re.compile(r"empty|resize|\.new\b|data_ptr|storage")

# A call of these would send messages to other ranks.
_NEVER = ("torch.distributed", "c10d")


class _Parameter(NamedTuple):
    name: str
    type: str | None  # as a schema prints it
    optional: bool = False
    keyword_only: bool = False


def handled_by(mode: object) -> list[Any]:
    """The functions that were given to `@handles` on the methods of this mode."""
    cls = type(mode)
    methods = [getattr(cls, name, None) for name in dir(cls)]
    methods += [value for base in cls.__mro__ for value in vars(base).values()]
    marks = [getattr(method, "__dict__", {}).get("_modestack_handles") for method in methods]
    return list(dict.fromkeys(func for mark in marks if mark for func in mark.functions))


def _overloads(func: Any) -> Iterator[list[_Parameter]]:
    """The required parameters of each way to call `func`."""
    is_operator = schemas.is_operator(func)
    for schema in schemas.schemas(func if is_operator else schemas.aten(func.__name__)):
        required = [a for a in schema if a.default is schemas.REQUIRED]
        if is_operator or not any(a.is_out for a in schema):
            yield [_Parameter(a.name, a.type, a.optional, a.keyword_only) for a in required]
    if not inspect.isfunction(func):
        return
    with contextlib.suppress(ValueError):  # it wraps a builtin
        yield [
            _Parameter(
                p.name,
                "Tensor" if p.name in ("self", "input") or _is_tensor(p.annotation) else None,
                keyword_only=p.kind is p.KEYWORD_ONLY,
            )
            for p in inspect.signature(definition(func)).parameters.values()
            if p.default is p.empty and p.kind is not p.VAR_KEYWORD
        ]


def _is_tensor(annotation: object) -> bool:
    return str(getattr(annotation, "__name__", annotation)).removeprefix("torch.") == "Tensor"


def _candidates(parameter: _Parameter, tensor: str) -> list[str]:
    if parameter.type == "Tensor":
        values = [tensor, *_TENSORS]
    elif parameter.type is None:
        values = [tensor, *_UNTYPED, *_TENSORS]
    else:
        values = list(_BY_TYPE.get(parameter.type, ()))
    values += ["None"] if parameter.optional else []
    return [f"{parameter.name}={value}" for value in values] if parameter.keyword_only else values


def _likeliest_first(sizes: list[int]) -> Iterator[list[int]]:
    """An index into each list of candidates: all 0, then all but one, then all but two..."""
    for count in range(len(sizes) + 1 if all(sizes) else 0):
        for places in itertools.combinations(range(len(sizes)), count):
            for picks in itertools.product(*(range(1, sizes[place]) for place in places)):
                chosen = dict(zip(places, picks, strict=True))
                yield [chosen.get(place, 0) for place in range(len(sizes))]


def _arguments_for(parameters: list[_Parameter]) -> Iterator[str]:
    names = ["x", *"y" * len(parameters)]
    tables = [
        [_candidates(p, rank.format(name)) for p, name in zip(parameters, names, strict=False)]
        for rank in _RANKS
    ]
    for picks in _likeliest_first([len(values) for values in tables[0]]):
        rows = ([values[i] for values, i in zip(table, picks, strict=True)] for table in tables)
        yield from dict.fromkeys(map(", ".join, rows))


def probe_for(func: object) -> Probe | None:
    """A call of `func` that plain torch accepts, or None if none was found."""
    if any(part in name_of(func) for part in _NEVER):
        return None
    if isinstance(func, MethodWrapperType):  # a property
        callee = f"{name_of(func)}.{func.__name__}"
        return next(filter(None, (probe_of([f"{callee}({a})"]) for a in _FOR_NO_SIGNATURE)), None)
    callee = expression_for(func)
    guesses = [itertools.islice(_arguments_for(p), _TRIES) for p in _overloads(func)]
    known = [_KNOWN[callee]] if callee in _KNOWN else []
    for arguments in itertools.chain(known, *guesses, _FOR_NO_SIGNATURE):
        forms = list(ways_to_call(callee, func, arguments))
        if (probe := probe_of(forms)) is None:
            continue
        again = probe_of(forms[:1])
        if _UNREPEATABLE.search(callee) or again is None or not same(probe.result, again.result):
            return Probe((forms[0],), probe.result, repeats=False)
        return probe
    return None
