"""Runs a call after the collectives that it depends on, and notes those that it starts.

`auto_wait` and `CommTensor` are two ways to bring calls here.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from modestack._torch.collectives import is_broadcast_source, is_collective, trace_wait
from modestack._torch.data_access import READ_DIRECTLY, Access, access, tensors_in
from modestack._torch.disable import no_torch_function
from modestack.distributed._async.memory_regions import regions
from modestack.distributed._async.pending import Handle, Transfer, make_room, pending, wait_for

# These read indices, or the tensors in a list, directly. A tensor that comes first they leave to
# operators, and may only view.
_SPARING = (
    *(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new),
    *(torch.tensor_split, Tensor.tensor_split, Tensor.__getitem__, Tensor.__setitem__),
)
# Functions that reach a tensor's data without an operator. These read it,
READERS = (
    *(Tensor.tolist, Tensor.__repr__, Tensor.__format__, Tensor.__deepcopy__, *_SPARING),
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


def use(reads: Iterable[Tensor], writes: Iterable[Tensor], whole_storage: bool = False) -> None:
    with no_torch_function():
        found = regions(reads), regions(writes, whole_storage)
    wait_for(*found)


def before_function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Waits for what one of the functions listed above is about to touch."""
    if pending:
        if func in _SPARING and args and isinstance(args[0], Tensor):
            args = args[1:]
        tensors = [torch.func.debug_unwrap(t) for t in tensors_in([*args, *kwargs.values()])]
        if func in WRITERS or func in EXPOSERS:
            use((), tensors, func in EXPOSERS)
        else:
            use(tensors, ())


def run_operator(
    op: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    owner: dict[Transfer, None] | None = None,
) -> Any:
    """Runs `op`. A collective that it starts is in `owner` for as long as it is pending."""
    if not pending and not is_collective(op):
        return op(*args, **kwargs)
    facts = access(op)
    if facts is None:  # it runs functions out of our sight, and they may close over anything
        for transfer in list(pending):
            transfer.wait()
        return op(*args, **kwargs)
    arguments = facts.named(args, kwargs)
    reads, writes, viewed = _sort(facts, arguments)
    if is_collective(op) and is_broadcast_source(op, arguments):
        reads, writes = writes, reads
    use(reads, writes)
    if beyond := facts.whole_storages(arguments):
        use((), beyond, whole_storage=True)
    if is_collective(op) and arguments.get("async_op", True) and (reads or writes):
        make_room()
        return _track(op, op(*args, **kwargs), reads, writes, owner)
    result = op(*args, **kwargs)
    if viewed and _copied_too_early(viewed, result):
        use(viewed, ())
        return op(*args, **kwargs)
    return result


def _sort(facts: Access, arguments: dict[str, Any]) -> tuple[list[Tensor], ...]:
    """The tensors that a call reads, those that it writes, and those that it only views."""
    reads: list[Tensor] = []
    writes: list[Tensor] = []
    viewed: list[Tensor] = []
    for name, value in arguments.items():
        if name not in facts.ignored:
            kind = writes if name in facts.written else viewed if name in facts.viewed else reads
            kind += tensors_in(value)
    return reads, writes, viewed


def is_view(result: Tensor, source: Tensor) -> bool:
    with no_torch_function():
        made, given = regions([result], True), regions([source], True)
        return source.layout is torch.strided and all(region in given for region in made)


def _copied_too_early(viewed: list[Tensor], result: Any) -> bool:
    """In inference mode `reshape`, `to` and the like arrive whole, and may be views or copies."""
    with no_torch_function():
        sources = regions(viewed)
    if not any(transfer.blocks(sources, ()) for transfer in list(pending)):
        return False
    return not all(any(is_view(made, source) for source in viewed) for made in tensors_in(result))


def _track(
    op: Any,
    result: Any,
    reads: list[Tensor],
    writes: list[Tensor],
    owner: dict[Transfer, None] | None,
) -> Any:
    """Notes the collective that gave `result`, and puts a handle of ours in it."""
    boxed = result[-1] if isinstance(result, tuple) else result
    if not isinstance(boxed, torch.ScriptObject):  # it has no work: it is over
        return result
    work = dist.Work.unbox(boxed)
    if isinstance(work, Handle):  # an outer block, or a CommTensor, has seen it already
        transfer = work.transfer
    else:
        transfer = Transfer(op.overloadpacket.__name__, work, reads, writes, trace_wait(op))
        boxed = boxed if transfer.handle is None else transfer.handle.boxed()
        transfer.join(pending)
    if owner is not None:
        transfer.join(owner)
    return (*result[:-1], boxed) if isinstance(result, tuple) else boxed
