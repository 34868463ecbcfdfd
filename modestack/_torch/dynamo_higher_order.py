"""Keeps our layers on in the bodies of `torch.cond` and the other higher-order operators.

Such an operator passes down through the modes like any call. Dynamo traces its bodies last, when
every mode has been popped, so we put ours back for that time.

A body allows no graph break and no side effect, and even an eager call compiles itself with
`fullgraph=True`. Only trying tells whether a handler can be traced there. If one cannot, we have
Dynamo start again without it.
"""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from modestack._torch import dynamo_attached, private_names
from modestack._torch.dynamo import constant, in_own_compile, is_ours, skip_frame
from modestack._torch.dynamo_attached import is_attached
from modestack._torch.function_modes import DeviceContext, entries

_PACKAGE = str(Path(__file__).parents[1]) + os.sep

HandlerName = tuple[type, str]  # a class of modes, and the name of one of its methods


@dataclass
class _Operator:
    """A call of a higher-order operator that Dynamo is tracing."""

    op: Any
    layers: list[Any]  # what its bodies run under, as Dynamo's variables
    in_body: bool = False

    def is_checkpoint(self) -> bool:
        """A checkpoint can run eagerly, so a graph break is the right answer to any handler."""
        return bool(self.op.name() == "tag_activation_checkpoint")


@dataclass
class _Attempt:
    """One attempt to trace a frame. Both lists have the innermost last."""

    operators: list[_Operator] = field(default_factory=list)
    handlers: list[HandlerName | None] = field(default_factory=list)

    def forbids_breaks(self) -> bool:
        return in_own_compile() or any(o.in_body and not o.is_checkpoint() for o in self.operators)


def _tracer() -> Any:
    with private_names():
        from torch._dynamo.symbolic_convert import InstructionTranslator
    return InstructionTranslator.current_tx()


def _attempt(tracer: Any) -> _Attempt:
    attempt: _Attempt = vars(tracer.output).setdefault("modestack_attempt", _Attempt())
    return attempt


def _untraceable(tracer: Any) -> set[HandlerName]:
    """The log is the one thing that Dynamo keeps from one attempt at a frame to the next."""
    found: set[HandlerName] = vars(tracer.speculation_log).setdefault("modestack_failed", set())
    return found


def may_trace(handler: HandlerName) -> bool:
    """Call this before Dynamo traces a handler. If it is false, the call must pass the mode by."""
    tracer = _tracer()
    attempt = _attempt(tracer)
    if attempt.forbids_breaks() and handler in _untraceable(tracer):
        return False
    if attempt.handlers:
        attempt.handlers[-1] = handler
    return True


def _is_layer(entry: Any) -> bool:
    """After `install()`, torch's own `DeviceContext` has our `__torch_function__`."""
    cls = entry.python_type()
    return is_ours(cls) or is_ours(cls.__torch_function__) or is_attached(entry.value)


def _stays_on(entry: Any, operator: _Operator) -> bool:
    """A mode with its own `__torch_function__` stays out of a body, as torch has it.

    `with torch.device` does not, because it must still win over our default. Nor does an attached
    mode leave a checkpoint, where it would be on in eager code.
    """
    cls = entry.python_type()
    if is_ours(cls.__torch_function__) or issubclass(cls, DeviceContext):
        return True
    return operator.is_checkpoint() and is_attached(entry.value)


def _operator_in(function: Any) -> Any:
    """The higher-order operator that one of Dynamo's variables stands for, or None."""
    with private_names():
        from torch._dynamo.variables.higher_order_ops import TorchHigherOrderOperatorVariable
    return function.value if issubclass(type(function), TorchHigherOrderOperatorVariable) else None


@contextmanager
def _noting_operator(tracer: Any, op: Any) -> Iterator[None]:
    """Notes the layers that are on when a higher-order operator meets the first mode."""
    operators = _attempt(tracer).operators
    if op is None or (operators and operators[-1].op is op and not operators[-1].in_body):
        yield
        return
    operator = _Operator(op, [])
    stack = tracer.symbolic_torch_function_state.mode_stack
    operator.layers += [entry for entry in stack if _stays_on(entry, operator)]
    operators.append(operator)
    try:
        were_first = allow_pushes()
        yield
        forget_pushes(were_first)
    finally:
        operators.pop()


@constant
def allow_pushes() -> bool:
    """Our layers push and pop, which a body may do only if the frame around it already has.

    Once the stack is as it was, pass the result to `forget_pushes`. Then there is no side effect
    for export to warn of.
    """
    with private_names():
        from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable as Stack
        from torch._guards import Source
    tracer = _tracer()
    side_effects = tracer.output.side_effects
    if Stack.stack_value_singleton in side_effects:
        return False
    # Dynamo's own way of noting the first push would itself count as a side effect in a body.
    variable = Stack(Source(), tracer.symbolic_torch_function_state.mode_stack)
    side_effects.track_mutable(Stack.stack_value_singleton, variable)
    return True


@constant
def forget_pushes(were_first: bool) -> bool:
    with private_names():
        from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable as Stack
    if were_first:
        del _tracer().output.side_effects.id_to_variable[id(Stack.stack_value_singleton)]
    return True


@contextmanager
def _trying_handler(tracer: Any) -> Iterator[None]:
    """Goes around one mode's part in a call, and deals with a handler that cannot be traced."""
    with private_names():
        from torch._dynamo import exc
    attempt = _attempt(tracer)
    is_strict = attempt.forbids_breaks()
    # From torch 2.13, `self.count += 1` is refused only at the end of the body unless we ask now.
    checks = getattr(tracer.output.side_effects, "defer_side_effect_checks", nullcontext)
    attempt.handlers.append(None)
    try:
        with checks() if is_strict else nullcontext():
            yield
    except (exc.Unsupported, exc.UserError) as error:
        handler = attempt.handlers[-1]
        if handler is None:
            raise
        if is_strict:
            _warn_if_skipped(handler, error)
            _untraceable(tracer).add(handler)
            tracer.speculation_log.clear()  # the next attempt takes another path
            raise exc.RestartAnalysis(restart_reason="a handler cannot be traced") from error
        operator = attempt.operators[-1] if attempt.operators else None
        if operator and not operator.is_checkpoint() and not tracer.output.root_tx.one_graph:
            # Dynamo cannot break the graph at the operator. Run eagerly, it compiles itself.
            raise exc.SkipFrame("a handler of a higher-order operator cannot be traced") from error
        raise
    finally:
        attempt.handlers.pop()


def _warn_if_skipped(handler: HandlerName, error: Exception) -> None:
    """Our fallbacks make do with seeing the operator as one call. A user's may need its body.

    Where a handler of ours stops the trace itself, it does so on purpose.
    """
    cls, name = handler
    name = "fallback" if name == "descend" else name
    stopped_in = [frame.filename for frame in getattr(error, "real_stack", None) or ()][-1:]
    on_purpose = name == "fallback" or all(f.startswith(_PACKAGE) for f in stopped_in)
    if not (on_purpose and is_ours(getattr(cls, name))):
        reason = str(error).partition("\n")[0]
        warnings.warn(
            f"{cls.__name__}.{name} does not run inside higher-order operators such as torch.cond, "
            f"because torch.compile cannot trace it there: {reason}",
            stacklevel=1,
        )


def _with_layers(trace_body: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(trace_body)
    def trace(body: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        operators = _attempt(tracer).operators
        stack = tracer.symbolic_torch_function_state.mode_stack
        # An `autograd.Function` is traced this way too, but passes no mode and so has them all on.
        if not operators or operators[-1].in_body or stack:
            return trace_body(body, tracer, *args, **kwargs)
        stack.extend(operators[-1].layers)
        operators[-1].in_body = True
        try:
            return trace_body(body, tracer, *args, **kwargs)
        finally:
            operators[-1].in_body = False
            stack.clear()

    return trace


def _inlining_regions(call_operator: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo reuses the body of a `nested_compile_region` whatever modes a later call would have.

    Such a region only saves compile time, so where that could be wrong it is inlined instead.
    """

    @functools.wraps(call_operator)
    def call(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        stack = tracer.symbolic_torch_function_state.mode_stack
        if any(map(_is_layer, stack)) or dynamo_attached.attached_modes():
            return args[0].call_function(tracer, list(args[1:]), kwargs)
        return call_operator(variable, tracer, args, kwargs)

    return call


def wrap_bodies(module: ModuleType) -> None:
    """Takes `torch._dynamo.variables.higher_order_ops`."""
    for name in ("trace_hop_function", "trace_hop_function_with_auto_output_flattening"):
        with private_names():
            setattr(module, name, _with_layers(getattr(module, name)))
    with private_names():
        variable = module._hop_name_to_variable_class["invoke_subgraph"]
        variable.call_function = _inlining_regions(variable.call_function)


def wrap_graph_runs(module: ModuleType) -> None:
    """Takes `torch._dynamo.output_graph`, which from torch 2.16 runs a graph with no modes on.

    An operator that compiled itself is shown to our layers only when it runs, so they must stay.
    """
    name = "temporarily_clear_torch_function_mode_stack"
    if (clear := getattr(module, name, None)) is None:
        return

    @functools.wraps(clear)
    def clear_unless_ours() -> Any:
        keep = in_own_compile() and any(is_ours(type(entry)) for entry in entries())
        return nullcontext() if keep else clear()

    setattr(module, name, skip_frame(clear_unless_ours))


def wrap_mode_calls(module: ModuleType) -> None:
    """Takes `torch._dynamo.variables.torch_function`."""
    with private_names():
        original = module.SymbolicTorchFunctionState.call_torch_function_mode

    @functools.wraps(original)
    def call_mode(state: Any, tracer: Any, function: Any, *args: Any) -> Any:
        if not any(map(_is_layer, state.mode_stack)):
            return original(state, tracer, function, *args)
        with _noting_operator(tracer, _operator_in(function)), _trying_handler(tracer):
            return original(state, tracer, function, *args)

    module.SymbolicTorchFunctionState.call_torch_function_mode = call_mode
