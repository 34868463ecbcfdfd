"""`check_mode`: tries a mode for the faults that hand-written modes usually have.

It is told nothing about the mode. It compares the mode with itself: one variant with another,
compiled with eager, checkpointed with not.
"""

import contextlib
import functools
import itertools
import logging
import operator
import random
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

import modestack as ms
from modestack._torch.disable import no_torch_function, torch_function_again
from modestack._torch.dispatch_modes import TorchDispatchMode
from modestack._torch.function_modes import DeviceContext, ThreadState, entries, modes_apply, push
from modestack._torch.names import name_of
from modestack._torch.trees import leaves
from modestack.testing._handled_calls import handled_by, probe_for
from modestack.testing._sample_calls import COMMON, Probe, function_of, operands, probes, same

MakeMode = Callable[[], TorchFunctionMode]

_CLOSELY = 8  # how many of the calls that the mode changes are compiled


def check_mode(make_mode: MakeMode) -> None:
    """Raises one `AssertionError`, with a sentence for each fault of the mode.

    `make_mode` takes no arguments and returns a new mode: a class will often do. The mode is tried
    with nothing else on, and the stack and the random state are left as they were.
    """
    if isinstance(make_mode, TorchFunctionMode) or not callable(make_mode):
        raise TypeError(
            f"check_mode needs a fresh mode for each trial, not {make_mode!r}: pass its class, or "
            "a function such as `lambda: Scale(2)`"
        )
    with ms.suspend_all(), _keeping_random_state(), _quietly():
        mode = make_mode()
        if not isinstance(mode, TorchFunctionMode):
            raise TypeError(f"{make_mode!r} returned {mode!r}, which is not a TorchFunctionMode")
        made_up = {func: _trial(probe_for, func) for func in handled_by(mode)}
        handled = [probe for probe in made_up.values() if isinstance(probe, Probe)]
        tried = [*probes(), *handled]
        outcomes = {
            form: _trial(_twice, make_mode, function_of(form))
            for probe in tried
            for form in probe.forms
        }
        if all(isinstance(outcome, Exception) for outcome in outcomes.values()):
            form, error = next(iter(outcomes.items()))
            raise AssertionError(f"Every call fails under the mode: `{form}` {_says(error)}.")
        changed = [probe for probe in tried if _is_changed(probe, outcomes)]
        found = [
            _broken_handler(tried, outcomes),
            _missed_variant(make_mode, tried, outcomes),
            _cut_off_layers(make_mode, tried),
            _changed_stack(make_mode, tried),
            _unlike_eager(make_mode, _choose(changed[:_CLOSELY], outcomes)),
            _failing_backward(make_mode, tried, outcomes),
            _wrong_gradients(make_mode, _choose([*changed, *handled], outcomes)),
        ]
    if untried := [name_of(f) for f, probe in made_up.items() if not isinstance(probe, Probe)]:
        warnings.warn(
            f"check_mode could not make up a call of {', '.join(untried)}, which "
            f"{type(mode).__name__} handles. Test that yourself, forward and backward.",
            stacklevel=2,
        )
    if faults := [f"\n- {fault}" for fault in found if fault]:
        count = "a fault" if len(faults) == 1 else f"{len(faults)} faults"
        raise AssertionError(f"{type(mode).__name__} has {count}:{''.join(faults)}")


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch warns about some of the calls, and Dynamo logs graph breaks."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _trial(experiment: Callable[..., Any], *arguments: Any) -> Any:
    """The result or the exception of a seeded run. What the mode does to the stack is undone."""
    before = ThreadState.now()
    torch.default_generator.manual_seed(0)
    random.seed(0)
    try:
        with torch_function_again(), torch.enable_grad():
            return experiment(*arguments)
    except Exception as error:
        return error
    finally:
        before.reinstate()


def _twice(make_mode: Callable[[], Any], function: Callable[..., Any]) -> list[Any]:
    """A mode with state may leave the first call alone."""
    inputs = operands(), operands()
    with make_mode():
        return [function(**values) for values in inputs]


@functools.cache
def _plain(form: str) -> Any:
    return _trial(_twice, contextlib.nullcontext, function_of(form))


def _says(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].partition(" Hint: ")[0].rstrip(".")
    return f"raises {type(error).__name__} ({first_line})"


def _is_changed(probe: Probe, outcomes: dict[str, Any]) -> bool:
    return any(not same(outcomes[form], _plain(probe.forms[0])) for form in probe.forms)


def _choose(wanted: list[Probe], outcomes: dict[str, Any]) -> list[str]:
    """Expressions for a costly check: those of these probes, and the commonest calls."""
    forms = [form for probe in wanted if probe.repeats for form in probe.forms]
    forms += [probe.forms[0] for probe in probes()[:COMMON]]
    return [form for form in dict.fromkeys(forms) if not isinstance(outcomes[form], Exception)]


def _repeats(make_mode: MakeMode, source: str, outcome: object) -> bool:
    """A mode with a generator of its own differs even from itself, which proves nothing."""
    return same(_trial(_twice, make_mode, function_of(source)), outcome)


def _broken_handler(tried: list[Probe], outcomes: dict[str, Any]) -> str | None:
    # A mode may refuse a call, or expect more of its tensors. These errors are never meant.
    for probe in tried:
        form, outcome = probe.forms[0], outcomes[probe.forms[0]]
        is_typo = isinstance(outcome, AttributeError) and isinstance(outcome.obj, ms.Call)
        if is_typo or isinstance(outcome, NameError | RecursionError):
            return f"A handler is broken: `{form}` {_says(outcome)}."
        if isinstance(outcome, list) and outcome[0] is None and probe.result is not None:
            return f"A handler is broken: `{form}` gives None; return the call's result."
    return None


def _missed_variant(
    make_mode: MakeMode, tried: list[Probe], outcomes: dict[str, Any]
) -> str | None:
    for probe in tried:
        first, *others = probe.forms
        for other in others:
            if same(outcomes[first], outcomes[other]):
                continue
            if not all(_repeats(make_mode, form, outcomes[form]) for form in (first, other)):
                continue
            works, odd = first, other
            if isinstance(outcomes[first], Exception) or (
                same(outcomes[first], _plain(first)) and not isinstance(outcomes[other], Exception)
            ):
                works, odd = other, first
            if isinstance(outcomes[odd], Exception):
                what = f"{_says(outcomes[odd])}, unlike"
            else:
                what = "gives another result than"
            return (
                f"A variant or keyword form is missed: `{odd}` {what} `{works}`; `@ms.handles` "
                "and `call[name]` cover every form."
            )
    return None


class _Below(TorchFunctionMode):
    """A layer to put under the mode. With `failing`, it fails the calls that reach it."""

    running = failing = False

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.failing:
            raise RuntimeError("check_mode has made this call fail")
        self.running = True
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.running = False


class _Kernels(TorchDispatchMode):
    """Notes which operators run, and whether they came through `below`."""

    def __init__(self, below: _Below) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.below = below
        self.through: set[object] = set()
        self.around: set[object] = set()

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (self.through if self.below.running else self.around).add(func)
        with no_torch_function():
            return func(*args, **(kwargs or {}))


def _kernels(make_mode: Callable[[], Any], form: str) -> _Kernels:
    values, below, mode = operands(), _Below(), make_mode()
    with below, mode, _Kernels(below) as kernels:
        function_of(form)(**values)
    return kernels  # type: ignore[no-any-return]


def _cut_off_layers(make_mode: MakeMode, tried: list[Probe]) -> str | None:
    # A mode may answer a call itself, or read values with modes off. It may not do the call's own
    # work with modes off.
    for probe in tried:
        seen = _trial(_kernels, make_mode, probe.forms[0])
        if isinstance(seen, Exception) or not seen.around:
            continue
        work = _kernels(contextlib.nullcontext, probe.forms[0]).through
        if (work - seen.through) & seen.around or (work and not seen.through):
            return (
                f"Lower layers are cut off: `{probe.forms[0]}` runs without reaching the modes "
                "below, the default device among them; pass it on with `call.proceed()` or "
                "`func(*args, **kwargs)`, with torch functions still enabled."
            )
    if _trial(_loses_default_device, make_mode) is True:
        return "Lower layers are cut off: the default device no longer applies to `torch.ones(1)`."
    return None


def _loses_default_device(make_mode: MakeMode) -> bool:
    placed = []

    class Watch(ms.Mode):
        @ms.handles(torch.ones)
        def ones(self, call: ms.Call) -> Any:
            has_scope = any(isinstance(entry, DeviceContext) for entry in entries())
            placed.append(has_scope or call["device"] is not None)
            return call.proceed()

    # The trial ends by putting the stack back, so a mode that corrupts it cannot hide the answer.
    ms.set_default_device("meta")
    Watch().__enter__()
    make_mode().__enter__()
    made = torch.ones(1)
    return not made.is_meta and placed == [False]  # a mode may choose a device itself


def _state() -> object:
    return [id(layer.mode) for layer in ms.stack()], modes_apply()


def _changed_stack(make_mode: MakeMode, tried: list[Probe]) -> str | None:
    def after_block(error: Exception | None) -> bool:
        push(_Below())
        before = _state()
        with contextlib.suppress(Exception), make_mode():
            if error is not None:
                raise error
        return _state() != before

    def after_call(form: str) -> bool:
        values, below = operands(), _Below()
        push(below)
        outside = _state()
        with contextlib.suppress(Exception), make_mode():
            inside, below.failing = _state(), True
            with contextlib.suppress(Exception):
                function_of(form)(**values)
            below.failing = False
            if _state() != inside:
                return True
        return _state() != outside

    advice = "undo each change in a `finally`, or use `with`"
    if _trial(after_block, None) is True:
        return f"The stack is left changed when the mode's block ends; {advice}."
    if _trial(after_block, RuntimeError("check_mode has raised this")) is True:
        return f"The stack is left changed after an exception in the mode's block; {advice}."
    for probe in tried:
        if _trial(after_call, probe.forms[0]) is True:
            return f"The stack is left changed after an exception in `{probe.forms[0]}`; {advice}."
    return None


def _unlike_eager(make_mode: MakeMode, forms: list[str]) -> str | None:
    # Dynamo shows no mode a property, nor on torch 2.11 these factories. No mode can help that.
    hidden = re.compile(r"^torch\.(as_)?tensor|\.__[gs]et__\(")
    forms = [form for form in forms if not hidden.search(form)]
    source = f"[{', '.join(forms)}]"

    def compiled(make: Callable[[], Any]) -> Any:
        return _trial(_twice, make, torch.compile(function_of(source), backend="aot_eager"))

    expected = _trial(_twice, make_mode, function_of(source))
    if isinstance(expected, Exception) or not _repeats(make_mode, source, expected):
        return None
    actual = compiled(make_mode)
    if isinstance(actual, Exception):
        if isinstance(compiled(contextlib.nullcontext), Exception):
            return None
        return f"Compiled results are unlike eager ones: torch.compile {_says(actual)}."
    for index, form in enumerate(forms):
        if not same([run[index] for run in actual], [run[index] for run in expected]):
            return (
                f"Compiled results are unlike eager ones: `{form}` gives another result under "
                "torch.compile, which traces a handler once and may show it the graph's own calls."
            )
    return None


def _backward(make_mode: Callable[[], Any], form: str, from_leaves: bool) -> bool:
    """Returns whether the gradients are finite."""
    values = operands()
    inputs = {name: values[name].requires_grad_() for name in "xy"}
    for name, leaf in inputs.items():
        values[name] = leaf if from_leaves else leaf.clone()
    with make_mode():
        result = function_of(form)(**values)
    # A call such as `x[0] = y[0]` returns nothing, and leaves its result in x.
    if outputs := [t for t in leaves((result, values["x"])) if t.requires_grad]:
        torch.autograd.backward(outputs, [torch.ones_like(t) for t in outputs])
    return all(t.grad is None or t.grad.isfinite().all() for t in inputs.values())


def _failing_backward(
    make_mode: MakeMode, tried: list[Probe], outcomes: dict[str, Any]
) -> str | None:
    forms = [form for probe in tried for form in probe.forms]
    for form in (form for form in forms if not isinstance(outcomes[form], Exception)):
        # Leaves show a write to an input, but a function that works in place refuses them.
        for from_leaves in (True, False):
            error = _trial(_backward, make_mode, form, from_leaves)
            if not isinstance(error, Exception):
                break
            # A mode may well object to a NaN that plain torch lets pass.
            if _trial(_backward, contextlib.nullcontext, form, from_leaves) is True:
                return (
                    f"Backward fails: with inputs that require grad, `{form}` {_says(error)}; a "
                    "handler must not write into its inputs, or into a result that autograd saved."
                )
    return None


def _gradients(make_mode: MakeMode, form: str, runner: Any, backward_inside: bool) -> Any:
    values, function = operands(), function_of(form)
    x, y = values["x"].requires_grad_(), values["y"].requires_grad_()

    def loss(x: Tensor, y: Tensor) -> Any:
        # Backward needs the result itself here, so a recompute that differs shows.
        return (function(x, y, values["n"]) ** 2).sum() * x.sum()

    with make_mode():
        result = runner(loss, x, y) ** 2  # and so does a first run that differs
        if backward_inside:
            result.backward()
    if not backward_inside:
        result.backward()
    return x.grad, y.grad


def _wrong_gradients(make_mode: MakeMode, forms: list[str]) -> str | None:
    for form, inside in itertools.product(forms, (True, False)):
        expected = _trial(_gradients, make_mode, form, operator.call, inside)
        if isinstance(expected, Exception):
            continue
        for reentrant in (False, True):
            runner = functools.partial(ms.checkpoint, use_reentrant=reentrant)
            actual = _trial(_gradients, make_mode, form, runner, inside)
            if not same(actual, expected):
                what = _says(actual) if isinstance(actual, Exception) else "gets other gradients"
                return (
                    f"Gradients are wrong under checkpoint: `{form}` {what} when it is recomputed "
                    f"{'inside' if inside else 'after'} the mode's block; the mode must treat a "
                    "call the same way the second time. If it has state, return a copy of it from "
                    "`for_recompute()`."
                )
    return None
