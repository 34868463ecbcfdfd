"""What the autograd engine needs before it can run on a backend written in Python."""

import functools
import operator
import threading
from typing import Any

import torch

from modestack._torch import private_names
from modestack._torch.dynamo import skip_frame

with private_names():
    from torch._C._acc import DeviceGuard
    from torch._C._autograd import DeviceType

_interrupted = threading.local()


class Guard(DeviceGuard):
    """C++ calls this from destructors, where an error ends the process.

    When a hook raises in backward, they run with its exception still pending, and any Python call
    would fail for it. So we take the exception here, and raise it once the engine has returned.
    """

    @skip_frame
    def type_(self) -> Any:
        try:
            operator.call(repr, None)  # raises what is pending; the interpreter's own calls may not
        except BaseException as error:
            _interrupted.by = error.__cause__ if type(error) is SystemError else error
        return DeviceType.PrivateUse1


def take_over_engine() -> None:
    run_backward = vars(torch.autograd)["_engine_run_backward"]

    @functools.wraps(run_backward)
    def run_on_this_thread(*args: Any, **kwargs: Any) -> Any:
        try:
            # The engine keeps a thread for each index that C++ knows, so none for index 1.
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except Exception:
            if "by" not in vars(_interrupted):
                raise
        raise vars(_interrupted).pop("by")

    vars(torch.autograd)["_engine_run_backward"] = run_on_this_thread
