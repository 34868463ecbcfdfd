"""TorchScript's functions and methods, whose calls and bodies reach no function mode."""

import functools
from collections.abc import Callable
from typing import Any

from modestack._torch import private_names
from modestack._torch.dynamo import skip_frame
from modestack._torch.function_modes import depth

with private_names():
    from torch._C import ScriptFunction, ScriptMethod
    from torch.jit._fuser import optimized_execution

__all__ = ["optimized_execution", "wrap_script_calls"]


def wrap_script_calls(wrapper: Callable[..., Any]) -> None:
    """While any mode is on, has each call from Python be `wrapper(run, *args, **kwargs)`."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @skip_frame
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not depth():
                return original(self, *args, **kwargs)
            run: Any = functools.partial(original, self)
            run.__name__ = self.name
            return wrapper(run, *args, **kwargs)

        return __call__

    classes: tuple[Any, ...] = ScriptFunction, ScriptMethod
    for cls in classes:
        cls.__call__ = wrap(cls.__call__)
