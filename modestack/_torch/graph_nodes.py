"""What a function needs that is a node of Dynamo's graph. Importing this imports Dynamo."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from modestack._torch import private_names, require_in_source
from modestack._torch.autograd import in_function_forward
from modestack._torch.dynamo import constant

with private_names():
    from torch._dynamo.utils import get_current_node
    from torch._subclasses.fake_tensor import is_fake

    _functional = torch.ops._c10d_functional

_F = TypeVar("_F", bound=Callable[..., Any])

_TRACES_FORWARD = "trace_forward_graph"


def opaque(function: _F) -> _F:
    """Dynamo records a call of `function` as one node, and AOTAutograd traces what it does."""
    return cast(_F, torch.compiler.allow_in_graph(function))


def in_fake_run() -> bool:
    """Whether Dynamo is running a node to learn its result. Only then can the graph still break."""
    return get_current_node() is not None


def is_real(tensor: Tensor) -> bool:
    return not is_fake(tensor)


def was_written(tensor: Tensor) -> bool:
    return tensor._version > 0


@constant
def in_users_function() -> bool:
    """Whether Dynamo is tracing an `autograd.Function`'s forward, by itself or with its caller."""
    require_in_source("_dynamo/variables/higher_order_ops.py", f"def {_TRACES_FORWARD}(")
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return in_function_forward() or _TRACES_FORWARD in names


def all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    pending = _functional.all_reduce(tensor.contiguous(), "sum", group.group_name)
    return cast(Tensor, _functional.wait_tensor(pending))


def all_to_all(
    sent: Tensor, receives: list[int], sends: list[int], group: dist.ProcessGroup
) -> Tensor:
    pending = _functional.all_to_all_single(sent.contiguous(), receives, sends, group.group_name)
    return cast(Tensor, _functional.wait_tensor(pending))
