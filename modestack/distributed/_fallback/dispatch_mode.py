"""The fallback: a dispatch mode that finds a right way to run every operator on DTensors.

In order of preference: a rule that moves elements, a plan that keeps the shards, a decomposition
into operators that have one, and gathering. Every choice is made from shapes and placements, so
all ranks make the same. No result is left `Partial`.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from typing_extensions import override

from modestack._torch import autograd, dtensor, operators
from modestack._torch.dispatch_modes import (
    TorchDispatchMode,
    dispatch_modes,
    push_dispatch_mode,
    remove_dispatch_mode,
)
from modestack._torch.dynamo import compiler_disable, is_higher_order
from modestack._torch.operators import Operator, OpOverload, honouring_conjugates
from modestack._torch.sharding_prop import become, placed
from modestack._torch.trees import leaves, replaced
from modestack.distributed._base.dry_run import Refused, asking_torch
from modestack.distributed._base.gathers import announce_gather, whole_bytes
from modestack.distributed._base.layout import Layout
from modestack.distributed._fallback.decompositions import RULES
from modestack.distributed._fallback.execute import execute
from modestack.distributed._fallback.gathered_views import gathered_copy
from modestack.distributed._fallback.moves import as_view, by_moving
from modestack.distributed._fallback.plan import (
    Plan,
    gathering,
    is_replicated_spec,
    spec_on,
    written_by,
)
from modestack.distributed._fallback.plan_costs import (
    grows,
    is_spread,
    keeps_no_shard,
    made_whole,
)
from modestack.distributed._fallback.planning import checked, plan_for
from modestack.distributed._fallback.redistribute import has_partials, local_of, reduced
from modestack.distributed._fallback.rng import common_stream, draws

# These address memory, which a sharded tensor does not have in one piece.
_BY_ADDRESS = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "set_"}

# Along a sharded dim, DTensor's rules for these gather, and torch's decompositions only reduce.
_BUILT_ON_SUMS = {
    "_log_softmax",
    "_log_softmax_backward_data",
    "_softmax",
    "_softmax_backward_data",
}

_DETACH = torch.ops.aten.detach.default

_log = logging.getLogger("modestack.distributed")


class _WouldGather(Exception):
    """Ends an attempt at a decomposition."""


class FallbackMode(TorchDispatchMode):
    """`mesh` is the one over which regular random numbers agree. DTensors bring their own."""

    supports_higher_order_operators = True

    def __init__(self, mesh: DeviceMesh, attempting: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mesh = mesh
        self.attempting = attempting
        # See `by_moving`.
        self.sources: dict[int, Layout] = {}
        self.source: Layout | None = None

    @override
    @compiler_disable
    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_higher_order(func):  # Its body runs out of our sight, and may draw.
            with common_stream(self.mesh, (), torch.device(self.mesh.device_type), None):
                return func(*args, **(kwargs or {}))
        op, kwargs = operators.describe(func), kwargs or {}
        distributed = leaves((args, kwargs), DTensor) if types else []
        if not distributed:
            return self._regular(op, args, kwargs)
        if func is _DETACH:  # Autograd calls this twice for each result that it saves.
            return dtensor.wrap(func(dtensor.unwrap(args[0])), dtensor.spec_of(args[0]))
        if op.is_composite:  # Autograd expands these, so they get here only in inference mode.
            return self._inside(op.expand, args, kwargs, self.attempting)
        specs = [dtensor.spec_of(tensor) for tensor in distributed]
        mesh = specs[0].mesh
        if mesh.get_coordinate() is None or any(spec.mesh != mesh for spec in specs[1:]):
            return func(*args, **kwargs)  # DTensor skips the first, and mostly refuses the second
        if op.name in _BY_ADDRESS:
            raise NotImplementedError(f"on_mesh cannot run {func}: a DTensor has no one storage")
        # An operator such as `unsqueeze_` changes the wrapper's own shape, which a write to the
        # local tensor would not. So take the view, and give the wrapper its geometry.
        if op.changes_geometry and not op.name.startswith("resize"):
            view = getattr(torch.ops.aten, op.name.removesuffix("_"))
            become(args[0], self._inside(view, args, kwargs, self.attempting))
            return args[0]
        # DTensors from outside the block may still await a reduction. One that is written must stay
        # the same object, so only the others are replaced.
        if any(map(has_partials, specs)) and not op.is_view:
            targets = set(map(id, written_by(op, args, kwargs)))
            args, kwargs = replaced((args, kwargs), lambda t: t if id(t) in targets else reduced(t))
        return self._dispatch_op(op, args, kwargs, mesh)

    def _regular(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A generator of the caller's own is the way to ask for numbers that differ by rank.
        if draws(op, args, kwargs) and op.argument("generator", args, kwargs) is None:
            like = leaves(args)
            device = kwargs.get("device") or (like[0].device if like else torch.device("cpu"))
            with common_stream(self.mesh, (), device, None):
                return op.op(*args, **kwargs)
        return op.op(*args, **kwargs)

    def _dispatch_op(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
    ) -> Any:
        specs = [spec_on(mesh, tensor) for tensor in leaves((args, kwargs))]
        inside = partial(self._inside, attempting=self.attempting)
        result = by_moving(op, args, kwargs, specs, self.source, self.sources, inside)
        if result is not NotImplemented:
            return result
        if all(map(is_replicated_spec, specs)):
            results = execute(Plan(specs, None), op, args, kwargs, mesh)
            # A view that was moved or gathered has other strides than its local tensor.
            if op.is_view and specs[0].stride != local_of(args[0]).stride():
                return _with_strides_of(checked(op, args, kwargs), results)
            return results
        if op.op in RULES:
            checked(op, args, kwargs)
            result = self._inside(RULES[op.op], args, kwargs, self.attempting)
            if result is not NotImplemented:
                return result
        plan = plan_for(op, args, kwargs, mesh)
        if plan is None:
            return self._without_plan(op, args, kwargs, mesh)
        # A decomposition that gathers on the way is no better than gathering once.
        if self.attempting and any(map(grows, specs, plan.inputs)):
            raise _WouldGather
        if op.name in _BUILT_ON_SUMS and keeps_no_shard(specs, plan.inputs):
            return self._without_plan(op, args, kwargs, mesh)
        if not self.attempting and (whole := made_whole(plan, op, args, kwargs, specs)):
            announce_gather(whole_bytes(*whole), str(op.op))
        # DTensor would view a redistributed copy, and so lose any write to the view.
        if op.is_view and plan.inputs[0].placements != specs[0].placements:
            return self._dispatch_op(
                op, (gathered_copy(args[0], plan.inputs[0]), *args[1:]), kwargs, mesh
            )
        return execute(plan, op, args, kwargs, mesh)

    def _without_plan(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
    ) -> Any:
        specs = [spec_on(mesh, tensor) for tensor in leaves((args, kwargs))]
        # Gathering a single number costs no more than reducing it, and deserves no warning.
        costly = any(not is_replicated_spec(spec) and math.prod(spec.shape) > 1 for spec in specs)
        expected = checked(op, args, kwargs)
        # An attempt that is given up must have changed nothing.
        if costly and op.decomposition and not (op.is_view or op.written or op.is_random):
            try:
                results = asking_torch(self._inside, op.decomposition, args, kwargs, True)
            except Refused as refusal:
                _log.debug("Gave up the decomposition of %s: %r", op.op, refusal.__cause__)
            else:
                if _can_stand_for(results, expected, leaves((args, kwargs))):
                    return results
        if costly and self.attempting:
            raise _WouldGather
        if spread := list(filter(is_spread, specs)):
            announce_gather(whole_bytes(*spread), str(op.op), has_rule=False)
        if op.is_view:
            target = _least_gathered(op, args, kwargs, mesh)
            return self._dispatch_op(op, (gathered_copy(args[0], target), *args[1:]), kwargs, mesh)
        return execute(gathering(specs), op, args, kwargs, mesh)

    def _inside(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        attempting: bool,
    ) -> Any:
        """Runs `func` under this mode again, since torch pops a mode while that handles one."""
        with only_fallback(FallbackMode(self.mesh, attempting)), honouring_conjugates():
            return func(*args, **kwargs)


def _can_stand_for(results: object, expected: object, operands: list[Tensor]) -> bool:
    """Decompositions are written for a compiler, which fixes dtypes and aliasing afterwards."""
    memory = {local_of(tensor).untyped_storage() for tensor in operands}
    found, wanted = leaves(results), leaves(expected)
    return len(found) == len(wanted) > 0 and all(
        (result.shape, result.dtype) == (like.shape, like.dtype)
        and local_of(result).untyped_storage() not in memory
        for result, like in zip(found, wanted, strict=True)
    )


def _with_strides_of(expected: object, results: object) -> Any:
    likes = iter(leaves(expected))

    def restrided(view: DTensor) -> DTensor:
        return as_view(dtensor.unwrap(view), next(likes, view), Layout.of(view))

    return replaced(results, restrided, DTensor)


def _least_gathered(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
) -> dtensor.Spec:
    """Placements under which a view is possible. Flattening an image keeps a batch sharded."""
    spec = dtensor.spec_of(args[0])
    # Planning reads only the spec, so the dummy's local tensor need not match it.
    for dim in reversed(range(mesh.ndim)):
        placements = [Replicate() if i == dim else p for i, p in enumerate(spec.placements)]
        target = placed(spec, placements)
        dummy = dtensor.wrap(dtensor.unwrap(args[0]), target)
        if target != spec and plan_for(op, (dummy, *args[1:]), kwargs, mesh):
            return target
    return gathering([spec]).inputs[0]


def current_fallback() -> FallbackMode | None:
    return next((mode for mode in dispatch_modes() if isinstance(mode, FallbackMode)), None)


def note_source(node: Node) -> None:
    """For a node that the current fallback has just seen made."""
    if (fallback := current_fallback()) and fallback.sources:
        autograd.metadata_of(node)[Layout] = fallback.sources.get(autograd.node_number(node))


def source_of(node: Node | None) -> Layout | None:
    return autograd.metadata_of(node).get(Layout) if node else None


def replace_fallback(fallback: FallbackMode | None) -> FallbackMode | None:
    """Makes `fallback` the only one among the dispatch modes, and returns the one that was there.

    Two would each reseed a random operator.
    """
    if (old := current_fallback()) is not None:
        remove_dispatch_mode(old)
    if fallback is not None:
        push_dispatch_mode(fallback)
    return old


@contextmanager
def only_fallback(fallback: FallbackMode | None) -> Iterator[None]:
    old = replace_fallback(fallback)
    try:
        yield
    finally:
        replace_fallback(old)
