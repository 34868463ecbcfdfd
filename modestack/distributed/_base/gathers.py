"""Saying so whenever a rank gets the whole of a sharded tensor."""

import math

from torch import Tensor, nn
from torch.distributed.tensor import Shard

from modestack._callsite import users_line
from modestack._torch.autograd import base_of
from modestack._torch.dtensor import Spec
from modestack._torch.sharding_prop import dtype_of
from modestack.distributed._base.origin import Origin, attributed_to, current_origin
from modestack.distributed._base.report import add_to_reports
from modestack.distributed._base.warn_at import warn_at


class GatherWarning(UserWarning):
    """`on_mesh` gathered a sharded tensor, so every rank now holds the whole of it."""


def is_gather(source: Spec, target: Spec) -> bool:
    """Whether each rank gets others' shards. That of a dim of size 1, as pooling leaves, is all."""
    return source.placements != target.placements and any(
        then.is_replicate()
        and not (now.is_replicate() or now.is_partial())
        and not (isinstance(now, Shard) and source.shape[now.dim] == 1)
        and source.mesh.size(i) > 1
        and math.prod(source.shape) > 1
        for i, (now, then) in enumerate(zip(source.placements, target.placements, strict=True))
    )


def is_parameter(tensor: Tensor) -> bool:
    """A parameter that the user has sharded is no activation, and nor is its transpose."""
    return isinstance(base_of(tensor), nn.Parameter)


def whole_bytes(*specs: Spec) -> int:
    return sum(math.prod(spec.shape) * dtype_of(spec).itemsize for spec in specs)


def announce_gather(nbytes: int, what: str | None = None, *, has_rule: bool = True) -> None:
    """Raises if the call's block is strict, and otherwise warns. Call it before any message.

    `what` is the operator, if that says more than the name of the user's call. `strict=True`
    forbids only the gathers of an operator that has no rule at all.
    """
    origin = current_origin() or Origin("an unknown call")
    if origin.may_gather and has_rule:
        return
    site = origin.site or users_line()
    call = f"the backward of {origin.operator}" if origin.backward else origin.operator
    problem = f"on_mesh has no sharding rule for {what or call} on these placements"
    if has_rule:
        problem += " that keeps the shards"
    if what is not None:
        problem += f" (in {call})"
    if origin.strict == "all" or (origin.strict and not has_rule):
        # A traceback from backward does not lead to the line.
        where = f". The call was made at {site}" if origin.backward else ""
        raise NotImplementedError(
            f"{problem}, and strict={origin.strict!r} forbids gathering its operands{where}"
        )
    add_to_reports("gather", nbytes, origin._replace(site=site))
    warn_at(site, f"{problem}, so it gathers the operands on every rank", GatherWarning)


def allowing_gathers() -> attributed_to:
    """A block for a gather that the user has asked for, or has just been told of."""
    origin = current_origin()
    return attributed_to(origin and origin._replace(may_gather=True))
