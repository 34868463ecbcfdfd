"""Runs a call after the collectives that it depends on.

`auto_wait` and `CommTensor` are two ways to bring calls here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modestack._torch.collectives import is_collective
from modestack._torch.data_access import READ_DIRECTLY
from modestack._torch.disable import no_torch_function
from modestack._torch.operators import OpOverload, describe
from modestack._torch.trees import leaves
from modestack.distributed._async.memory_regions import regions
from modestack.distributed._async.pending import Owner, pending, use
from modestack.distributed._async.starting import start

# These read indices, or the tensors in a list, directly. A tensor that comes first they leave to
# operators, and may only view.
_READ_INDICES = (
    *(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new),
    *(torch.tensor_split, Tensor.tensor_split, Tensor.__getitem__, Tensor.__setitem__),
)
# Functions that reach a tensor's data without an operator. These read it,
READERS = (
    *(Tensor.tolist, Tensor.__repr__, Tensor.__format__, Tensor.__deepcopy__, *_READ_INDICES),
    # `torch.Tensor([t[0], t[1]])` converts each item with dispatch switched off.
    *(Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__, Tensor.__bool__),
    *(torch.sparse_coo_tensor, torch.sparse_csr_tensor, torch.sparse_csc_tensor),
    *(torch.sparse_bsr_tensor, torch.sparse_bsc_tensor, torch.sparse_compressed_tensor),
    *(Tensor.item, torch.tensordot, F.ctc_loss, torch.ctc_loss),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, *READ_DIRECTLY),
)
# these write it, or hand it to code that may,
WRITERS = (
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr),
    *(Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.data.__set__),  # type: ignore[attr-defined]
)
# and these do so with the whole storage.
EXPOSERS = (Tensor.untyped_storage, Tensor.storage, Tensor.share_memory_, Tensor.__reduce_ex__)


def before_function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Waits for what one of the functions listed above is about to touch."""
    if pending.any():
        if func in _READ_INDICES and args and isinstance(args[0], Tensor):
            args = args[1:]
        tensors = [torch.func.debug_unwrap(t) for t in leaves((args, kwargs))]
        if func in WRITERS or func in EXPOSERS:
            use((), tensors, func in EXPOSERS)
        else:
            use(tensors, ())


def run_operator(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    owner: Owner | None = None,
) -> Any:
    """Runs an operator. A collective that it starts is in `owner` until it is over."""
    if not pending.any() and not is_collective(func):
        return func(*args, **kwargs)
    if not isinstance(func, OpOverload):
        # A higher-order operator runs functions out of our sight, which may close over anything.
        for collective in pending.all():
            collective.wait()
        return func(*args, **kwargs)
    op = describe(func)
    if is_collective(func):
        return start(op, args, kwargs, owner)
    arguments = op.named(args, kwargs)
    reads, writes, viewed = op.tensors_by_use(arguments)
    use(reads, writes)
    if beyond := op.whole_storages(arguments):
        use((), beyond, whole_storage=True)
    result = func(*args, **kwargs)
    if viewed and _copied_too_early(viewed, result):
        use(viewed, ())
        return func(*args, **kwargs)
    return result


def is_view(result: Tensor, source: Tensor) -> bool:
    with no_torch_function():
        made, given = regions([result], True), regions([source], True)
        return source.layout is torch.strided and all(region in given for region in made)


def _copied_too_early(viewed: list[Tensor], result: Any) -> bool:
    """In inference mode `reshape`, `to` and the like are not decomposed, and may view or copy."""
    with no_torch_function():
        sources = regions(viewed)
    if not pending.in_the_way(sources, ()):
        return False
    return not all(any(is_view(made, source) for source in viewed) for made in leaves(result))
