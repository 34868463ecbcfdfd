"""Finding the call that makes the first NaN."""

import copy
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from typing_extensions import override

import modestack as ms
from modestack._patterns import matcher
from modestack._torch.autograd import (
    function_class,
    in_function_forward,
    next_node_number,
    node_number,
    nodes_behind,
    nodes_since,
)
from modestack._torch.disable import no_torch_function
from modestack._torch.dynamo import break_graph, is_dynamo_compiling
from modestack._torch.names import name_of
from modestack._torch.reading import is_plain
from modestack._torch.running import inside
from modestack._torch.subclasses import is_dtensor
from modestack._torch.trees import leaves
from modestack.modes._addresses import Addresses, Patterns, as_patterns
from modestack.modes._check_backward import BACKWARD, GradientChecks, Source
from modestack.modes._flaws import Flaw, is_float, worst
from modestack.modes._results import ALLOCATING, fill_fresh, given_by, written

_PROPERTY = ("__get__", "__set__", "__delete__")
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
# With `beta=0` these do not read their first argument, for which attention passes `torch.empty`.
_WITH_BETA = ("addbmm", "addmm", "addmv", "addr", "baddbmm")
_FUNCTIONS = 64  # This many runs of an `autograd.Function` may wait for their results to be used.


class _State:
    """What the mode works out as it runs. None of it is pickled."""

    def __init__(self, ignore: tuple[str, ...]) -> None:
        self.ignores = matcher(ignore)
        self.addresses = Addresses()
        self.gradients = GradientChecks()
        self.infinity: str | None = None
        self.functions: dict[int, Source] = {}
        self.weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def note_alias(self, tensor: object, alias: Tensor) -> None:
        """Many optimizers write into `weight.data`, which is no `Parameter`."""
        with no_torch_function():
            if isinstance(tensor, nn.Parameter) and is_plain(alias):
                self.weights.add(alias.untyped_storage())

    def is_update_of_weights(self, target: object) -> bool:
        """Once an overflow has been let through, an update that is written by hand counts too."""
        with no_torch_function():
            has_weights = any(
                isinstance(t, nn.Parameter) or (is_plain(t) and t.untyped_storage() in self.weights)
                for t in leaves(target)
            )
        return has_weights and (self.gradients.overflow is not None or inside("torch.optim."))

    def is_update_of_sound_weights(self, target: object) -> bool:
        """A NaN that got past every check, such as one in a gradient set by hand, stops here."""
        return self.is_update_of_weights(target) and worst(target, all_shards=True) < Flaw.NAN

    def error_for_weights(self, call: ms.Call) -> FloatingPointError:
        overflow = self.gradients.overflow
        cause = f" Earlier, backward made {overflow}." if overflow else ""
        return FloatingPointError(
            f"{name_of(call.func)} wrote NaN into weights, at {call.site}.{cause}"
        )


class CheckFinite(ms.Mode):
    """Raises `FloatingPointError` at the call that makes a NaN or, with `inf`, an infinity.

    A call that was given a NaN is not to blame for its result. One that was given an infinity is
    to blame for a NaN. The backward of each call is checked too, even after the block has ended,
    and the error names the forward call. Addresses that match `ignore`, a pattern or several, are
    not blamed in either direction. The mode waits for an accelerator at each call.
    """

    _ignore: tuple[str, ...] = ()  # Pickles of format 1 have none.

    def __init__(self, inf: bool = False, ignore: Patterns = ()) -> None:
        self.inf = inf
        self._ignore = as_patterns(ignore, "ignore")

    @functools.cached_property
    def _state(self) -> _State:
        return _State(self._ignore)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_state"}

    @override
    def __repr__(self) -> str:
        ignore = f", ignore={list(self._ignore)}" if self._ignore else ""
        return f"CheckFinite(inf={self.inf}{ignore})"

    @override
    def cache_key(self) -> Hashable:
        return (self.inf, self._ignore) if self._ignore else self.inf

    @override
    def __enter__(self) -> Self:
        if not is_dynamo_compiling():
            self._state.addresses.restart()
        return super().__enter__()

    @override
    def for_recompute(self) -> Self:
        other = copy.copy(self)
        other._state = copy.copy(self._state)
        other._state.addresses = self._state.addresses.for_recompute()
        return other

    @ms.handles(*ALLOCATING)
    def allocate(self, call: ms.Call) -> Any:
        """Fresh memory may hold anything. Filled with NaN, it gets no later call blamed."""
        if is_dynamo_compiling():
            break_graph()
        result = call.proceed()
        with no_torch_function():
            if is_float(result):
                fill_fresh(result, math.nan)
        return result

    @ms.handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
    @ms.handles(torch.from_file, torch.as_strided, Tensor.as_strided_, Tensor.view, Tensor.set_)
    @ms.handles(Tensor.resize_, Tensor.resize_as_, Tensor.__getitem__, Tensor.detach)
    def expose(self, call: ms.Call) -> Any:
        """These compute nothing: they show values that came from elsewhere."""
        if is_dynamo_compiling():
            break_graph()
        state, first = self._state, next_node_number()
        is_update = call.func == _SET_DATA and state.is_update_of_sound_weights(call.args[0])
        if is_update and worst(call.args[1], all_shards=True) is Flaw.NAN:
            raise state.error_for_weights(call)
        result = call.proceed()
        if call.func == _GET_DATA or call.func is Tensor.detach:
            state.note_alias(call.args[0], result)
        if (given := given_by(call, result)) is not None:
            self._watch(call, state.addresses.next(call), leaves(given), first)
        return result

    @ms.handles(Tensor.backward, torch.autograd.backward, torch.autograd.grad)
    def differentiate(self, call: ms.Call) -> Any:
        """The forward may have run before the block, and `create_graph` makes nodes of its own."""
        if is_dynamo_compiling():
            break_graph()
        gradients, name = self._state.gradients, name_of(call.func)
        self._watch_rest(call.args[:1], f"a node that was made before {name} at {call.site}")
        gradients.latest = None
        try:
            result = call.proceed()
        except FloatingPointError as error:
            if str(error).startswith(f"{BACKWARD} made "):
                error.args = (name + str(error).removeprefix(BACKWARD),)
            raise
        # A gradient for a tensor in the middle of the graph never leaves the hooked nodes.
        flaw = worst(result, all_shards=True)
        if gradients.latest is not None and flaw >= (Flaw.INF if self.inf else Flaw.NAN):
            raise FloatingPointError(f"{name} made {gradients.latest}")
        self._watch_rest(result, f"a node that {name} made at {call.site}")
        return result

    @override
    def fallback(self, call: ms.Call) -> Any:
        name = getattr(call.func, "__name__", "").partition(".")[0]
        if is_dynamo_compiling():
            if name in _PROPERTY:
                return call.proceed()
            break_graph()
        if name in _PROPERTY:
            return self.expose(call)  # `x.T` makes a node.
        inputs = [*call.args, *[value for key, value in call.kwargs.items() if key != "out"]]
        if name in ("copy_", "fill_"):  # What the target held is no input.
            del inputs[0]
        elif call.name in _WITH_BETA and _is_zero(call.get("beta")):
            del inputs[[value is call["input"] for value in inputs].index(True)]
        # Most results are finite, so read the inputs first only if the call may overwrite them.
        target = written(call)
        may_write = target is not None or not inspect.isroutine(call.func)
        before = worst(inputs, all_shards=True) if may_write else None
        spreads_to_weights = before is Flaw.NAN and self._state.is_update_of_sound_weights(target)
        first = next_node_number()
        result = call.proceed()
        if (given := given_by(call, result)) is None:
            return result
        outputs, address = leaves(given), self._state.addresses.next(call)
        flaw = worst(outputs, all_shards=True)
        if flaw and not self._state.ignores(address):
            if before is None:  # All ranks get here only if they agreed on the result.
                before = worst(inputs, all_shards=any(map(is_dtensor, outputs)))
            if flaw > before or (spreads_to_weights and flaw is Flaw.NAN):
                self._blame(call, address, flaw, before, outputs)
        self._watch(call, address, outputs, first, has_nan=flaw is Flaw.NAN)
        return result

    def _blame(
        self, call: ms.Call, address: str, flaw: Flaw, before: Flaw, outputs: list[Tensor]
    ) -> None:
        state, name = self._state, name_of(call.func)
        overflow = state.gradients.overflow
        if flaw is Flaw.INF and not self.inf:
            state.infinity = f"{name} ({address}), at {call.site}"
            return
        if before is Flaw.NONE:
            error = FloatingPointError(
                f"{name} made {flaw.word} from finite inputs, at {call.site}"
            )
            error.add_note(f"Its address is {address}.")
            raise error
        if state.is_update_of_weights(written(call)):
            raise state.error_for_weights(call)
        # Gradients that overflowed under a loss scaler are clipped before the step is skipped.
        with no_torch_function():
            is_between_steps = call.module is None and not any(t.requires_grad for t in outputs)
        if not (overflow and is_between_steps):
            cause = f" The latest call to make one was {state.infinity}." if state.infinity else ""
            raise FloatingPointError(
                f"{name} ({address}) made NaN from inputs that hold an infinity, "
                f"at {call.site}{cause and '.'}{cause}"
            )

    def _watch(
        self, call: ms.Call, address: str, outputs: list[Tensor], first: int, has_nan: bool = False
    ) -> None:
        """Has the backward of a call checked, and of any `autograd.Function` that it follows."""
        state = self._state

        def source(what: str) -> Source:
            return Source(f"{what} ({address}), at {call.site}", state.ignores(address), has_nan)

        # No mode sees `Function.apply`, but its node is the last one made before its forward runs.
        if in_function_forward() and first - 1 not in state.functions:
            state.functions[first - 1] = source(f"the Function that calls {name_of(call.func)}")
            if len(state.functions) > _FUNCTIONS:
                state.functions.pop(next(iter(state.functions)), None)
        # Asking for `grad_fn` raises for some views, such as one that was made under `no_grad`.
        if next_node_number() > first and (nodes := nodes_since(outputs, first)):
            state.gradients.watch(nodes, source(name_of(call.func)), self.inf)
            for earlier, _ in (edge for node in nodes for edge in node.next_functions):
                if earlier is not None and function_class(earlier) is not None:
                    self._watch_unseen(earlier, lambda name: source(f"{name}, before this call"))

    def _watch_rest(self, tensors: object, description: str) -> None:
        for node in nodes_behind(leaves(tensors)):
            self._watch_unseen(node, lambda name: Source(f"{name}, {description}"))

    def _watch_unseen(self, node: Node, otherwise: Callable[[str], Source]) -> None:
        if not self._state.gradients.watches(node):
            cls = function_class(node)
            name = node.name() if cls is None else cls.__name__
            seen = None if cls is None else self._state.functions.pop(node_number(node), None)
            if seen is not None:
                seen = seen._replace(description=f"{name}, {seen.description}")
            self._state.gradients.watch([node], seen or otherwise(name), self.inf)


def _is_zero(value: object) -> bool:
    return isinstance(value, int | float) and value == 0
