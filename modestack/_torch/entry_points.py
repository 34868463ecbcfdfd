"""The ways into torch's C++ that get a gate, and what a mode is shown for each.

A missing gate is only slower, but one that asks about the wrong function is wrong. A binding that
torch generates for an operator shows itself. Any other may show something else, as `x + y` shows
`Tensor.add`, or nothing at all, so we call it once to find out.
"""

from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, GetSetDescriptorType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._torch import private_names
from modestack._torch.disable import modes_disabled, torch_function_again
from modestack._torch.function_modes import call_under

with private_names():
    from torch import _tensor
    from torch._C import TensorBase, _dispatch_get_all_op_names, _set_grad_enabled

    _MODULES = ("_nn", "_linalg", "_fft", "_special", "_sparse", "_nested")
    _NAMESPACES = [type(torch._C._VariableFunctions), *(getattr(torch._C, m) for m in _MODULES)]

__all__ = ["PYTHON_MODULES", "Function", "Property", "TensorBase", "functions", "properties"]

PYTHON_MODULES = (torch.nn.functional, torch.functional, torch.autograd, _tensor)
"""Their functions reach modes through a global of theirs, `handle_torch_function`."""

# These have an operator's name, but never reach a mode.
_NEVER_SHOWN = {
    "_nnpack_available",
    "_use_cudnn_rnn_flatten_weight",
    "is_vulkan_available",
    "range",
    "set_",
}

# Methods that have no operator of their name in some release, by whether they take an operand.
_UNARY = (
    "__bool__ __complex__ __float__ __index__ __int__ __invert__ _is_view bfloat16 bool byte char "
    "cpu cuda data_ptr dim double element_size float get_device half has_names int is_contiguous "
    "long ndimension nelement numel short storage_offset tolist type untyped_storage xpu"
)
_BINARY = (
    "__add__ __eq__ __floordiv__ __ge__ __gt__ __iadd__ __idiv__ __ifloordiv__ __imod__ __imul__ "
    "__isub__ __le__ __lt__ __matmul__ __mod__ __mul__ __ne__ __radd__ __rand__ __rmul__ __ror__ "
    "__rxor__ __sub__ __truediv__ new_tensor"
)


class Function(NamedTuple):
    target: Any
    shown: Any
    owner: type | ModuleType
    name: str
    """At each call, torch looks up `shown` in `owner` by this name."""


class Property(NamedTuple):
    target: GetSetDescriptorType
    get: object
    set: object | None


class _Answers(TorchFunctionMode):
    """Notes the function, and does not run it."""

    shown: Any = None

    @override
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.shown = func


def _shown_for(func: Callable[..., object], *args: object) -> Any:
    mode = _Answers()
    with torch_function_again():
        call_under([mode], func, *args)
    return mode.shown


def _scratch() -> Tensor:
    with modes_disabled():
        return torch.zeros(1, dtype=torch.float32, device="cpu")


def _candidates() -> Iterator[Function]:
    qualified = (name.partition(".")[0] for name in _dispatch_get_all_op_names())
    operators = {name[len("aten::") :] for name in qualified if name.startswith("aten::")}
    operators -= _NEVER_SHOWN
    for namespace in _NAMESPACES:
        for name in sorted(operators.intersection(dir(namespace))):
            if type(func := getattr(namespace, name)) is BuiltinFunctionType:
                yield Function(func, func, namespace, name)
    methods = {n: m for n, m in vars(TensorBase).items() if type(m) is MethodDescriptorType}
    for name, method in methods.items():
        if name in operators:
            yield Function(method, method, Tensor, name)

    x = _scratch()
    for names, args in ((_UNARY, (x,)), (_BINARY, (x, x))):
        for name in sorted((methods.keys() & names.split()) - operators):
            if type(shown := _shown_for(methods[name], *args)) is MethodDescriptorType:
                yield Function(methods[name], shown, Tensor, shown.__name__)
    # `torch.no_grad` calls this twice.
    if _shown_for(_set_grad_enabled, torch.is_grad_enabled()) is _set_grad_enabled:
        yield Function(_set_grad_enabled, _set_grad_enabled, torch._C, "_set_grad_enabled")


def _profiler_marks() -> Iterator[Function]:
    """An optimizer calls these at each step. No other member of `torch.ops` has a gate."""
    profiler = torch.ops.profiler
    enter, leave = profiler._record_function_enter_new, profiler._record_function_exit
    for op, name in ((enter, enter.__name__), (leave._RecordFunction, leave.__name__)):
        if _shown_for(op._op, "") is op:
            yield Function(op._op, op, profiler, name)


def functions() -> list[Function]:
    """The builtins and methods. One that `Tensor` overrides in Python shows the override."""
    own = [found for found in _candidates() if getattr(found.owner, found.name) is found.shown]
    return [*own, *_profiler_marks()]


def properties() -> Iterator[Property]:
    x = _scratch()
    values = {"data": x, "grad": None, "requires_grad": False}
    for name, target in vars(TensorBase).items():
        if type(target) is not GetSetDescriptorType or getattr(Tensor, name) is not target:
            continue
        if _shown_for(target.__get__, x) == target.__get__:
            sets = name in values and _shown_for(target.__set__, x, values[name]) == target.__set__
            yield Property(target, target.__get__, target.__set__ if sets else None)
