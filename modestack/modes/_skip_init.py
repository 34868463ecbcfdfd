"""Building a model without drawing its initial weights."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import init
from typing_extensions import override

import modestack as ms
from modestack._callsite import callers
from modestack._torch.dynamo import constant
from modestack._torch.running import inside

# These do more than draw, and never show themselves to a mode. `trunc_normal_` even redraws until
# its values are in range, so it would loop for ever if only its draws were skipped.
_ELABORATE = ("trunc_normal_", "orthogonal_", "sparse_")


class SkipInit(ms.Mode):
    """Random initialisers leave their tensor as it is. Constant ones still fill it.

    That covers `torch.nn.init`, and `Tensor.uniform_` and `Tensor.normal_`, with which models
    write initialisers of their own. Other threads are not affected.
    """

    @override
    def __repr__(self) -> str:
        return "SkipInit()"

    @override
    def cache_key(self) -> Hashable:
        return ()

    @override
    def fallback(self, call: ms.Call) -> Any:
        # These three hide their draw; other initialisers arrive as the calls that they make. They
        # arrive as whatever has their name now, and transformers puts wrappers there while it
        # builds a model, so `@handles` would miss them.
        func = call.func
        if func is init.uniform_ or func is init.normal_ or func is init.kaiming_uniform_:
            return call.kwargs["tensor"]
        return call.proceed()

    @ms.handles(Tensor.uniform_, Tensor.normal_)
    def draw(self, call: ms.Call) -> Any:
        return call.proceed() if inside("torch.distributions.") else call.args[0]

    @ms.handles(Tensor.is_meta)
    def is_meta(self, call: ms.Call) -> Any:
        """From torch 2.13, the elaborate initialisers return at once for a meta tensor."""
        return _in_elaborate_initialiser() or call.proceed()

    # Before that, each of their steps has to be skipped.

    @ms.handles(
        Tensor.erfinv_, Tensor.mul_, Tensor.add_, Tensor.clamp_, Tensor.copy_, Tensor.__setitem__
    )
    def write(self, call: ms.Call) -> Any:
        return call.args[0] if _in_elaborate_initialiser() else call.proceed()

    @ms.handles(torch.linalg.qr)
    def qr(self, call: ms.Call) -> Any:
        return (call.args[0], call.args[0]) if _in_elaborate_initialiser() else call.proceed()

    @ms.handles(torch.randperm)
    def randperm(self, call: ms.Call) -> Any:
        return torch.arange(0) if _in_elaborate_initialiser() else call.proceed()


@constant
def _in_elaborate_initialiser() -> bool:
    """Only the direct caller counts, since a layer above may make calls of its own meanwhile."""
    for module, frame in callers(from_handler=True):
        return module == "torch.nn.init" and frame.f_code.co_name.endswith(_ELABORATE)
    return False
