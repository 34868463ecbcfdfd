"""`requires_capability` as a decorator, for tests that run without the plugin."""

import functools
import inspect
import sys
import unittest
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from modestack.testing._capabilities import CapabilityError, admit, check_names

T = TypeVar("T", bound=Callable[..., Any])

_NAMES = "_required_capabilities"


def requires_capability(*names: str) -> Callable[[T], T]:
    """Skips a test function, method or class unless the device supports all of `names`.

    The device is the accelerator if there is one, else cpu, as of when the test is due to run. A
    refused test gets no `setUp`, and `setUpClass` runs only if some test of the class is admitted.
    Under the plugin this is the same as the marker.
    """
    check_names(names)

    def decorate(test: Any) -> Any:
        if isinstance(test, type):
            _guard_class(test)
        else:
            test = _guard_function(test, names)
            _guard_enclosing_class(sys._getframe(1))
        setattr(test, _NAMES, (*required_by(test), *names))
        return test

    return decorate


def required_by(*owners: object) -> list[str]:
    return [name for owner in owners for name in getattr(owner, _NAMES, ())]


def _guard_function(test: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        admit(names)
        return test(*args, **kwargs)

    async def await_call(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return functools.wraps(test)(await_call if inspect.iscoroutinefunction(test) else call)


def _guard_enclosing_class(frame: FrameType | None) -> None:
    # A method's class does not exist yet, and further decorators may hide whatever we return. So
    # leave a note in the class body, which Python acts on when it builds the class.
    while frame and frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # the frame of a function
        frame = frame.f_back
    if frame and "__qualname__" in frame.f_locals:
        frame.f_locals["_capability_note"] = _Note()


class _Note:
    def __set_name__(self, owner: type, name: str) -> None:
        delattr(owner, name)
        _guard_class(owner)


def _refusal(case: unittest.TestCase) -> Exception | None:
    try:
        admit(required_by(type(case), getattr(case, case._testMethodName, None)))
    except (unittest.SkipTest, CapabilityError) as refusal:
        return refusal
    return None


class _AllRefused:
    """Replaces `__unittest_skip__`, which unittest reads before it calls `setUpClass`."""

    def __init__(self, already_skipped: bool) -> None:
        self.already_skipped = already_skipped
        self.loaded: dict[type, dict[str, unittest.TestCase]] = {}

    def __get__(self, instance: object, owner: type) -> bool:
        cases = self.loaded.get(owner, {}).values()
        return self.already_skipped or (bool(cases) and all(map(_refusal, cases)))


def _guard_class(cls: Any) -> None:
    if not issubclass(cls, unittest.TestCase):  # a mixin, perhaps: guard the cases that use it
        cls.__init_subclass__ = classmethod(_guarding_subclasses(cls))
        return
    if isinstance(inspect.getattr_static(cls, "__unittest_skip__", None), _AllRefused):
        return
    all_refused = _AllRefused(getattr(cls, "__unittest_skip__", False))
    init, run = cls.__init__, cls.run

    @functools.wraps(init)
    def init_and_record(self: unittest.TestCase, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        all_refused.loaded.setdefault(type(self), {})[self._testMethodName] = self

    @functools.wraps(run)
    def run_if_admitted(self: unittest.TestCase, result: Any = None) -> Any:
        refusal = None if all_refused.already_skipped else _refusal(self)
        if refusal is None:
            return run(self, result)
        result = self.defaultTestResult() if result is None else result
        result.startTest(self)
        if isinstance(refusal, unittest.SkipTest):
            result.addSkip(self, str(refusal))
        else:
            result.addError(self, (type(refusal), refusal, refusal.__traceback__))
        result.stopTest(self)
        return result

    cls.__init__, cls.run, cls.__unittest_skip__ = init_and_record, run_if_admitted, all_refused


def _guarding_subclasses(mixin: Any) -> Callable[..., None]:
    own = vars(mixin).get("__init_subclass__")

    def init_subclass(cls: Any, **kwargs: Any) -> None:
        (own.__get__(None, cls) if own else super(mixin, cls).__init_subclass__)(**kwargs)
        if issubclass(cls, unittest.TestCase):
            _guard_class(cls)

    return init_subclass
