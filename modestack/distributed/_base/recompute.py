"""Running a call again in backward, so that forward need not save its large operands."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


@contextmanager
def recording(device: torch.device) -> Iterator[None]:
    """For a graph that is dropped at once, and so is no business of a checkpoint around us."""
    with ExitStack() as stack:
        if not torch.is_grad_enabled():
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        if device.type != "meta":  # The operands have been cast already.
            stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.enable_grad())
        yield
