"""Finding the call that makes the first NaN."""

import cmath
import inspect
import math
import numbers
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

import modestack as ms
from modestack._callsite import users_line
from modestack._torch.disable import no_torch_function
from modestack._torch.dynamo import break_graph, is_dynamo_compiling
from modestack._torch.has_values import has_values
from modestack._torch.names import name_of
from modestack._torch.trees import leaves


class CheckFinite(ms.Mode):
    """Raises `FloatingPointError` at a call that turns finite inputs into NaN or, with `inf`, inf.

    A call that was given a NaN or an inf is not to blame for its result.
    """

    def __init__(self, inf: bool = False) -> None:
        self.inf = inf

    @override
    def __repr__(self) -> str:
        return f"CheckFinite(inf={self.inf})"

    @override
    def cache_key(self) -> Hashable:
        return self.inf

    @ms.handles(torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted)
    @ms.handles(Tensor.new_empty, Tensor.new_empty_strided)
    def allocate(self, call: ms.Call) -> Any:
        """Fresh memory may hold anything. Filled with NaN, it gets no later call blamed."""
        if is_dynamo_compiling():
            break_graph()
        result = call.proceed()
        with no_torch_function():
            is_dense = result.layout == torch.strided and not result.is_nested
            if is_dense and _is_float(result) and has_values(result) and 0 not in result.stride():
                result.detach().fill_(math.nan)
        return result

    @ms.handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
    @ms.handles(torch.from_file, torch.as_strided, Tensor.as_strided_, Tensor.view, Tensor.set_)
    @ms.handles(Tensor.resize_, Tensor.resize_as_, Tensor.__getitem__)
    def expose(self, call: ms.Call) -> Any:
        """These compute nothing: they show values that came from elsewhere."""
        return call.proceed()

    @override
    def fallback(self, call: ms.Call) -> Any:
        if getattr(call.func, "__name__", "") in ("__get__", "__set__", "__delete__"):
            return call.proceed()
        if is_dynamo_compiling():
            break_graph()
        name = getattr(call.func, "__name__", "").partition(".")[0]
        inputs = [*call.args, *[value for key, value in call.kwargs.items() if key != "out"]]
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if name in ("copy_", "fill_"):  # what the target held is no input
            del inputs[0]
        # Most results are finite, so read the inputs first only if the call may overwrite them.
        may_write = in_place or name.startswith("__i") or not inspect.isroutine(call.func)
        may_write = may_write or call.kwargs.get("inplace") or call.kwargs.get("out") is not None
        if may_write and _flaw(inputs, inf=True):
            return call.proceed()
        result = call.proceed()
        outputs = call.args[:1] if in_place else leaves(result)
        flaw = _flaw(outputs, self.inf)
        if flaw and (may_write or not _flaw(inputs, inf=True)):
            name, line = name_of(call.func), users_line(from_handler=True)
            raise FloatingPointError(f"{name} made {flaw} from finite inputs, at {line}")
        return result


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _flaw(values: object, inf: bool) -> str | None:
    """Says which of NaN and, with `inf`, inf is among `values`."""
    with no_torch_function():
        for value in leaves(values, (Tensor, numbers.Complex)):
            if isinstance(value, Tensor):
                value = _worst(value)
            if isinstance(value, numbers.Complex) and not isinstance(value, numbers.Integral):
                if cmath.isnan(value):
                    return "NaN"
                if inf and cmath.isinf(value):
                    return "inf"
    return None


def _worst(tensor: Tensor) -> float:
    """NaN if the tensor holds one, else inf if it holds one, else 0."""
    tensor = torch.func.debug_unwrap(tensor)  # under vmap, values cannot be read
    if not _is_float(tensor) or torch.nn.parameter.is_lazy(tensor) or not has_values(tensor):
        return 0.0
    tensor = tensor.detach()  # or autograd would save it, and a checkpoint would count that
    if tensor.is_sparse:
        tensor = tensor.coalesce()
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    if tensor.element_size() == 1:  # few functions take 8-bit floats
        tensor = tensor.float()
    if cmath.isfinite(tensor.sum().item()) or tensor.isfinite().all():  # the first is quicker
        return 0.0
    return math.nan if tensor.isnan().any() else math.inf
