"""Scripted and traced code, which runs under the fallback as if it were one call."""

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.disable import no_torch_function
from modestack._torch.scripts import optimized_execution
from modestack._torch.trees import leaves
from modestack.distributed._ops.mesh_mode import MeshMode


def run_script(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not leaves((args, kwargs), DTensor) or (block := ms.find(MeshMode)) is None:
        return run(*args, **kwargs)
    # No mode has been popped for this call, and a fused kernel would read the wrapper's memory.
    with no_torch_function(), optimized_execution(False):
        return block.take(run, *args, **kwargs)
