"""Which functions have a rule, and the part of deciding that Dynamo traces."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.dynamo import break_graph, constant
from modestack._torch.graph_nodes import in_users_function
from modestack._torch.operators import operators_named
from modestack._torch.patch_points import is_fullgraph
from modestack._torch.schemas import is_operator
from modestack._torch.trees import leaves
from modestack.distributed._compile.node import name_for, node
from modestack.distributed._fallback.rng import may_draw
from modestack.distributed._fallback.tested_ops import ELEMENTWISE

# By `call.name`. The first six work along some dims of their input, and take other tensors whole.
_NAMES = {
    "along dim": "cat concat cumsum glu log_softmax normalize softmax softmin",
    "along the last": "linear",
    "along a shape": "layer_norm rms_norm",
    "along none": "embedding",
    "padding": "pad",
    "by sample": """
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d
        group_norm interpolate max_pool1d max_pool2d max_pool3d
    """,
    "batch norm": "batch_norm",
    "reduction": "amax amin logsumexp mean std sum var vector_norm",
    "product": "bmm matmul mm",
    "attention": "scaled_dot_product_attention",
    "convolution": "conv1d conv2d conv3d",
    "view": """
        bfloat16 contiguous detach double flatten float getitem half permute reshape t to transpose
        unflatten unsqueeze view
    """,
    "pieces": "chunk split unbind",
    # Operators of these names are missing, or lack torch's tag.
    "pointwise": """
        celu elu hardshrink hardsigmoid hardtanh leaky_relu logsigmoid mish relu6 rsub selu softplus
        softshrink softsign square tanhshrink
    """,
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def trace(call: ms.Call, may_compile: bool) -> Any:
    """Adds the call to the graph, or breaks the graph there."""
    func, tensors = call.func, leaves((call.args, call.kwargs))
    if func is F.dropout and not (call["training"] and call["p"]) and may_compile:
        return call["input"]
    if not any(isinstance(tensor, DTensor) for tensor in tensors):
        if _may_draw(func):
            break_graph()
        return call.proceed()
    kind = _kind_of(func, call.name)
    # The backward of a user's function needs its hooks, and Dynamo would trace it with none.
    if not kind or not may_compile or in_users_function() or "out" in call.kwargs:
        break_graph()
    kind, options = _options(kind, call, tensors[0].ndim)
    # Eagerly, halos travel while the kernel runs, which is worth a break where one is allowed.
    return node(name_for(func), kind, options, is_fullgraph(), call.args, call.kwargs)


def _options(kind: str, call: ms.Call, ndim: int) -> tuple[str, Any]:
    """The arguments that a rule needs. Only here do they have names."""
    if kind in ("along dim", "reduction", "pieces"):
        dim = call["dim"]
        if dim is None and kind != "reduction":
            break_graph()
        dims = (dim,) if isinstance(dim, int) else tuple(dim or range(ndim))
        return ("along" if kind == "along dim" else kind), dims
    if kind == "along the last":
        has_rows = call["bias"] is not None and call["bias"].ndim > 1
        return ("none" if has_rows else "along"), (-1,)
    if kind == "along a shape":
        return "along", tuple(range(-len(call["normalized_shape"]), 0))
    if kind == "along none":
        if call.func is not F.embedding:  # `torch.embedding` takes the weight first.
            return "none", ()
        is_plain = call["max_norm"] is None and not (call["scale_grad_by_freq"] or call["sparse"])
        return ("along" if is_plain else "none"), ()
    if kind == "padding":
        return "along", tuple(range(-(len(call["pad"]) // 2), 0))
    if kind == "by sample":
        return "along", tuple(range(1, ndim))
    if kind == "batch norm" and not call["training"]:
        return kind, (1,)
    if kind == "convolution":
        return kind, (call["stride"], call["padding"], call["dilation"], call["groups"])
    if kind in ("pointwise", "product", "view") or (kind == "attention" and not call["dropout_p"]):
        return kind, ()
    return "none", ()


@constant
def _may_draw(func: Callable[..., Any]) -> bool:
    return may_draw(func)


@constant
def _kind_of(func: Callable[..., Any], name: str) -> str:
    """Empty if there is no rule, as for a user's function that shares a name with torch's."""
    owner = getattr(func, "__objclass__", func)
    if not (getattr(owner, "__module__", None) or "").startswith("torch"):
        return ""
    if is_operator(func):  # Their arguments go by other names.
        return ""
    name = name.strip("_")
    if name in _KINDS:
        return _KINDS[name]
    operators = operators_named(getattr(torch.ops.aten, name, None))
    is_pointwise = name in ELEMENTWISE or any(op.is_pointwise for op in operators)
    return "pointwise" if is_pointwise and not any(op.is_random for op in operators) else ""
