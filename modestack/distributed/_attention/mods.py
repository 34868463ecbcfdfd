"""A `score_mod` and a `mask_mod` of `flex_attention`, made to work on a rank's part."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._torch.disable import no_torch_function
from modestack._torch.flex_attention import Blocks, indexing_by_tensors
from modestack._torch.trees import leaves, replaced
from modestack.distributed._base.grad_sync import Groups, replicated

_ONE_BLOCK = 2**30


class _Substituting(TorchFunctionMode):
    """Puts every tensor that is not among `own`, or made in this block, through `change`."""

    def __init__(self, own: Sequence[Tensor], change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.own, self.change = {id(t): t for t in own}, change

    @override
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = replaced(
            (args, kwargs or {}), lambda t: t if id(t) in self.own else self.change(t)
        )
        result = func(*args, **kwargs)
        self.own.update({id(t): t for t in leaves(result)})
        return result


def with_buffers(
    mod: Callable[..., Tensor], examples: Sequence[Tensor], groups: Groups
) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
    """`mod`, taking the tensors that it captures as further arguments, and values for those.

    Each rank finds only a term of such a tensor's gradient, and needs the whole of a sharded one.
    """
    captured: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        captured[id(tensor)] = tensor
        if not isinstance(tensor, DTensor):
            return tensor
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    with torch.no_grad(), indexing_by_tensors(), _Substituting(examples, note):
        mod(*examples)

    def lifted(*arguments: Tensor) -> Tensor:
        own, buffers = arguments[: len(examples)], arguments[len(examples) :]
        given = dict(zip(captured, buffers, strict=True))
        with _Substituting(own, lambda tensor: given.get(id(tensor), tensor)):
            return mod(*own)

    return lifted, replicated(groups, *captured.values())


def shifted_by(
    mod: Callable[..., Tensor], starts: Sequence[int], first: int
) -> Callable[..., Tensor]:
    """`mod` for indices that count from `starts`. They are its arguments from number `first` on."""

    def shifted(*arguments: Tensor) -> Tensor:
        indices = [index + start for index, start in zip(arguments[first:], starts, strict=False)]
        return mod(*arguments[:first], *indices, *arguments[first + len(starts) :])

    return shifted


def mask_mod_of(blocks: Blocks, keys: int) -> Callable[..., Tensor]:
    """A function that says all that the blocks do, since a shard need not begin where one does."""
    rows, columns = blocks.size
    if rows == columns == _ONE_BLOCK:  # This is what torch passes if there is no mask.
        return blocks.mask_mod
    with no_torch_function():
        tables = [_listed(*x, -(-keys // columns)) for x in (blocks.partial, blocks.full) if x]
    batch, heads = tables[0].shape[:2]

    def mask_mod(b: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
        block = b % batch, h % heads, row // rows, column // columns
        seen = tables[0][block] & blocks.mask_mod(b, h, row, column)
        return seen if blocks.full is None else seen | tables[1][block]

    return mask_mod


def _listed(counts: Tensor, indices: Tensor, blocks: int) -> Tensor:
    """For each block, whether it is among the first `counts` of its row's `indices`."""
    unused = torch.arange(indices.shape[-1], device=indices.device) >= counts[..., None]
    table = torch.zeros(*counts.shape, blocks + 1, dtype=torch.bool, device=indices.device)
    table.scatter_(-1, indices.long().masked_fill(unused, blocks), True)
    return table[(None,) * (4 - table.ndim)]


def as_one_block(mask_mod: Callable[..., Tensor], query: Tensor, key: Tensor) -> tuple[Any, ...]:
    """The operator's `block_mask`, which leaves everything to `mask_mod`."""
    ones = torch.ones(1, 1, 1, dtype=torch.int32, device=query.device)
    mask = BlockMask.from_kv_blocks(
        ones,
        ones[None] - 1,
        BLOCK_SIZE=_ONE_BLOCK,
        mask_mod=mask_mod,
        seq_lengths=(query.shape[2], key.shape[2]),
    )
    return mask.as_tuple()
