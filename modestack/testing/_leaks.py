"""The leak check: a pytest plugin that fails a test which leaves the stack changed."""

from collections import Counter
from collections.abc import Generator, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import pytest

import modestack as ms
from modestack._torch.dispatch_modes import dispatch_modes
from modestack._torch.function_modes import DeviceContext, ThreadState


@dataclass(frozen=True)
class _Thing:
    """Something that is on. Setting an equal default again, anywhere, is no change."""

    identity: Hashable
    name: str = field(compare=False)
    opened_at: str | None = field(compare=False)
    is_implied: bool = field(default=False, compare=False)  # by another, so rarely worth telling

    def __str__(self) -> str:
        return f"{self.name}, opened " + (f"at {self.opened_at}" if self.opened_at else "by torch")


def _things() -> Counter[_Thing]:
    things = []
    layers = ms.stack()
    state = ThreadState.now()
    for layer in layers:
        mode = layer.mode
        if type(mode) is DeviceContext and mode is state.context:  # Torch's own setter made it.
            name = f"the default device '{mode.device}'"
            things += [_Thing(name, name, None), _Thing("device", "the device", None, True)]
        elif mode is state.context:
            things.append(_Thing("device", "the device", layer.opened_at, is_implied=True))
        elif isinstance(mode, DeviceContext):
            things.append(_Thing(id(mode), f"torch.device('{mode.device}')", layer.opened_at))
        else:
            things.append(_Thing(id(mode), f"the mode {type(mode).__name__}", layer.opened_at))
    # The stack shows only the innermost device, and nothing of a suspension.
    for record in state.records:
        name, site = record.describe(), record.site and "{}:{}".format(*record.site)
        if not record.is_layer:
            identity = name if record.thread_wide else id(record)
            things.append(_Thing(identity, name, site, is_implied=record.is_marker))
    return Counter(things)


class _Watch:
    """One test, from just before its first function-scoped fixture to just after its last."""

    def __init__(self, item: pytest.Item) -> None:
        self.expected = _things()
        self.note_clean()
        self.has_failed = False
        self._item = item
        item.addfinalizer(self._finish)  # the first added is the last run

    def note_clean(self) -> None:
        self._clean = ThreadState.now()
        self._dispatch_modes = dispatch_modes()

    def changes(self) -> list[str]:
        found = _things()
        changes = [("left", thing) for thing in (found - self.expected).elements()]
        changes += [("lost", thing) for thing in (self.expected - found).elements()]
        told = [change for change in changes if not change[1].is_implied] or changes
        return [f"  {verb} {thing}" for verb, thing in told]

    def _finish(self) -> None:
        del self._item.stash[_WATCH]
        _suspects.pop(self._item.nodeid, None)
        if not (changes := self.changes()):
            return
        for mode in reversed(dispatch_modes()):  # a leaked scope may hold one: `auto_wait` does
            if mode not in self._dispatch_modes:
                mode.__exit__(None, None, None)
        self._clean.reinstate()
        message = "\n".join(["The test leaked: it left the mode stack changed.", *changes])
        if not self.has_failed:
            pytest.fail(message, pytrace=False)
        self._item.add_report_section("teardown", "leak check", message)


_WATCH = pytest.StashKey[_Watch]()
_suspects: dict[str, pytest.Item] = {}  # tests whose own body changed the stack, by id


def _watch(item: pytest.Item) -> _Watch:
    if _WATCH not in item.stash:
        item.stash[_WATCH] = _Watch(item)
    return item.stash[_WATCH]


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, Any, Any]:
    if fixturedef.scope == "function":
        _watch(request.node)
        return (yield)
    watch = request._pyfuncitem.stash.get(_WATCH, None)
    if watch is None:
        return (yield)
    # A wider fixture, asked for late with `getfixturevalue`. What it holds is not the test's.
    before = _things()
    value = yield
    if before == watch.expected:
        watch.note_clean()
    watch.expected = watch.expected + _things() - before
    return value


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    watch = _watch(item)
    before = _things()
    try:
        yield
    except (Exception, pytest.fail.Exception):
        watch.has_failed = True
        raise
    if _things() != before and watch.changes():
        _suspects[item.nodeid] = item


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> Generator[None, None, None]:
    """Makes a leak the test's own failure, where otherwise it would be an error in teardown.

    Its fixtures may yet clean up, so they go first. That waits until the report has been made,
    because fixtures often read it.
    """
    if item := _suspects.pop(report.nodeid, None):
        _watch(item).has_failed = report.failed  # unittest reports a failure without raising it
        if report.passed:
            call = pytest.CallInfo.from_call(
                lambda: _tear_down(item), "call", (pytest.exit.Exception, KeyboardInterrupt)
            )
            verdict = pytest.TestReport.from_item_and_call(item, call)
            if verdict.failed:
                report.outcome, report.longrepr = "failed", verdict.longrepr
                vars(report).pop("wasxfail", None)
    return (yield)


def _tear_down(item: pytest.Item) -> None:
    capture = item.config.pluginmanager.getplugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else nullcontext():
        item.session._setupstate.teardown_exact(item.parent)  # type: ignore[arg-type]
