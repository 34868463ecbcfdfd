"""`torch.set_default_dtype`, for one thread and one block."""

import inspect
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

import modestack as ms

# The dtypes that may be the default, and the complex dtype that goes with each.
_COMPLEX = {
    torch.float16: torch.complex32,
    torch.bfloat16: torch.complex64,
    torch.float32: torch.complex64,
    torch.float64: torch.complex128,
}
_INTEGERS = (int, torch.SymInt, torch.SymBool)
_FLOATS = (float, torch.SymFloat)


def _functions(names: str) -> list[Any]:
    return [attrgetter(name)(torch) for name in names.split()]


_FLOAT_FACTORIES = _functions(
    "empty empty_permuted empty_strided eye ones rand randn zeros scalar_tensor from_file "
    "bartlett_window blackman_window hamming_window hann_window kaiser_window "
    "fft.fftfreq fft.rfftfreq ops.aten.range"
)
_SPARSE_FACTORIES = _functions(
    "sparse_coo_tensor sparse_compressed_tensor sparse_csr_tensor sparse_csc_tensor "
    "sparse_bsr_tensor sparse_bsc_tensor"
)
# Given only integers, these return floats.
_TO_FLOAT = _functions(
    "acos acosh angle asin asinh atan atan2 atanh copysign corrcoef cos cosh cumulative_trapezoid "
    "deg2rad digamma erf erfc erfinv exp exp2 expm1 i0 ldexp lgamma log log10 log1p log2 logit "
    "logsumexp mvlgamma polygamma rad2deg reciprocal rsqrt sigmoid sin sinc sinh sqrt tan tanh "
    "trapezoid trapz xlogy gradient Tensor.__rtruediv__"
)
_TO_FLOAT += [F.softsign, F.tanhshrink, F.pairwise_distance, F.poisson_nll_loss]
_TO_FLOAT += [F.cosine_embedding_loss, F.margin_ranking_loss, F.triplet_margin_loss]
_TO_FLOAT += [
    func
    for module in (torch.fft, torch.special)
    for name, func in vars(module).items()
    if inspect.isbuiltin(func)
    and name not in ("round", "softmax", "log_softmax")
    and not name.endswith(("freq", "shift", "docstr"))
]
# Given integers and a Python float, these compute in floats too.
_ARITHMETIC = _functions(
    "add sub rsub mul pow floor_divide fmod remainder clamp clamp_min clamp_max Tensor.__rsub__ "
    "Tensor.__rpow__ Tensor.__rfloordiv__ Tensor.__rmod__ eq ne lt le gt ge"
)


class DefaultDtype(ms.Mode):
    """Results that would have had torch's default float dtype have `dtype` instead.

    The innermost block wins, and other threads are not affected. Code that asks
    `torch.get_default_dtype()` still gets torch's own answer.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        if not isinstance(dtype, torch.dtype) or dtype not in _COMPLEX:
            choices = ", ".join(map(str, _COMPLEX))
            raise TypeError(f"{dtype!r} cannot be the default dtype: pass one of {choices}")
        self.dtype = dtype

    @override
    def __repr__(self) -> str:
        return f"DefaultDtype({self.dtype})"

    @override
    def cache_key(self) -> Hashable:
        return self.dtype

    @ms.handles(*_FLOAT_FACTORIES)
    def from_nothing(self, call: ms.Call) -> Any:
        return self._make(call, 0.0)

    @ms.handles(torch.normal)
    def normal(self, call: ms.Call) -> Any:
        return call.proceed() if call["size"] is None else self._make(call, 0.0)

    @ms.handles(torch.linspace, torch.logspace)
    def spaced(self, call: ms.Call) -> Any:
        return self._make(call, [0.0, _kind(call["start"]), _kind(call["end"])])

    @ms.handles(torch.arange)
    def arange(self, call: ms.Call) -> Any:
        return self._make(call, [_kind(call[name]) for name in ("start", "end", "step")])

    @ms.handles(torch.full)
    def full(self, call: ms.Call) -> Any:
        return self._make(call, _kind(call["fill_value"]))

    @ms.handles(torch.tensor, torch.as_tensor, torch.asarray)
    def from_data(self, call: ms.Call) -> Any:
        return self._make(call, call["obj" if call.func is torch.asarray else "data"])

    @ms.handles(*_SPARSE_FACTORIES)
    def sparse(self, call: ms.Call) -> Any:
        values = call["values"]
        return self._make(call, 0.0 if values is None else values)

    @ms.handles(*_TO_FLOAT)
    def to_float(self, call: ms.Call) -> Any:
        return self._promote(call)

    @ms.handles(torch.cov)
    def cov(self, call: ms.Call) -> Any:
        """Its `fweights` must stay integers."""
        if _has_float_tensor(call):
            return call.proceed()
        return call.proceed(input=call["input"].to(self.dtype))

    @ms.handles(*_ARITHMETIC)
    def arithmetic(self, call: ms.Call) -> Any:
        return self._promote(call) if _has_float(call) else call.proceed()

    @ms.handles(torch.div)
    def divide(self, call: ms.Call) -> Any:
        exact = call.kwargs.get("rounding_mode") is None
        return self._promote(call) if exact or _has_float(call) else call.proceed()

    @ms.handles(torch.where)
    def where(self, call: ms.Call) -> Any:
        if not _has_float(call) or _has_float_tensor(call):
            return call.proceed()
        name = "other" if isinstance(call["input"], complex) else "input"
        cast = torch.as_tensor(call[name], dtype=self.dtype, device=call["condition"].device)
        return call.proceed(**{name: cast})

    def _make(self, call: ms.Call, data: object) -> Any:
        """Makes a tensor of the dtype that `data` would have, if the default has a say in that."""
        if call["dtype"] is not None or call.kwargs.get("out") is not None:
            return call.proceed()
        samples = _samples(data)
        ours = [self.dtype for s in samples if type(s) in _FLOATS]
        ours += [_COMPLEX[self.dtype] for s in samples if type(s) is complex]
        if not ours:
            return call.proceed()
        dtype = ours[-1]
        for sample in samples:
            if not _is_python_number(sample) and hasattr(sample, "dtype"):  # a tensor, or NumPy's
                dtype = torch.promote_types(dtype, torch.as_tensor(sample).dtype)
        return call.proceed(dtype=dtype)

    def _promote(self, call: ms.Call) -> Any:
        """Casts the operands, not the result, which would have lost its precision by then."""
        if _has_float_tensor(call):
            return call.proceed()

        def cast(value: object) -> Any:
            return value.to(self.dtype) if isinstance(value, Tensor) else value

        if not any(isinstance(v, Tensor) for v in _operands(call)):
            first = call["input"]  # as in `torch.add(1, 0.1)`, which is always on the cpu
            dtype = _COMPLEX[self.dtype] if isinstance(_kind(first), complex) else self.dtype
            return call.proceed(input=torch.tensor(first, dtype=dtype, device="cpu"))
        kwargs = {k: v if k == "out" else cast(v) for k, v in call.kwargs.items()}
        return call.func(*map(cast, call.args), **kwargs)


def _is_python_number(value: object) -> bool:
    """Ask this before `hasattr`, which Dynamo cannot answer for a dynamic size."""
    return isinstance(value, _INTEGERS) or type(value) in _FLOATS


def _kind(number: Any) -> Any:
    """A Python number of the same kind. Where torch wants a number, only the kind matters."""
    if isinstance(number, Tensor):
        return 0j if number.is_complex() else 0.0 if number.is_floating_point() else 0
    if _is_python_number(number) or getattr(number, "ndim", None) != 0:
        return number
    return number.item()  # NumPy's


def _samples(data: object) -> list[Any]:
    """Elements of `data`, with at least one of each type. No elements at all count as floats."""
    if not isinstance(data, Sequence) or isinstance(data, str):
        return [data]
    if len(data) == 0:
        return [0.0]
    if not torch.compiler.is_compiling() and (types := set(map(type, data))) <= {bool, int, float}:
        return [kind() for kind in types]  # at C speed: lists of numbers may be long
    return [sample for item in data for sample in _samples(item)]


def _operands(call: ms.Call) -> list[Any]:
    return [*call.args, *[value for key, value in call.kwargs.items() if key != "out"]]


def _has_float(call: ms.Call) -> bool:
    scalars = [v for v in _operands(call) if not isinstance(v, Tensor)]
    return any(isinstance(_kind(v), (*_FLOATS, complex)) for v in scalars)


def _has_float_tensor(call: ms.Call) -> bool:
    tensors = [v for v in _operands(call) if isinstance(v, Tensor)]
    return any(t.is_floating_point() or t.is_complex() for t in tensors)
