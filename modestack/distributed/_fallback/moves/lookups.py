"""Reading and writing a sharded tensor at indices that are held in tensors.

The host does not know the indices, and finding them out would wait for the device. So each rank's
indices visit every rank that holds a part of the indexed dim, which serves those that fall in its
part. No rank ever has more than one other's indices and values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from modestack._torch.sharding_prop import placed
from modestack.distributed._base.gathers import announce_gather, whole_bytes
from modestack.distributed._base.groups import all_reduce
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.messages import Peers, send_and_receive
from modestack.distributed._base.origin import current_origin
from modestack.distributed._base.rank_checks import largest
from modestack.distributed._base.transfer import Box, packed, sizes_of
from modestack.distributed._fallback.gathered_views import pass_on
from modestack.distributed._fallback.moves.rule import Move, layout_like, renumbered
from modestack.distributed._fallback.plan import spec_on
from modestack.distributed._fallback.redistribute import layout_of, local_of
from modestack.distributed._fallback.redistribute import move as moved

_SUMMABLE = (torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Lookup(NamedTuple):
    """Which elements of `x` a call *picks*: those that it returns, or that it writes to."""

    x: Tensor
    indices: dict[int, Tensor]  # for each dim of `x` that is indexed
    shape: tuple[int, ...]  # of the picked elements
    start: int  # the first of their dims that is not one of `x`'s
    end: int  # the indices are broadcast to the dims before this one
    wraps: bool = False  # whether an index may count from the end

    @property
    def kept(self) -> dict[int, int]:
        """For each dim of `x` that is not indexed, its place among the picked elements' dims."""
        dims = [dim for dim in range(self.x.ndim) if dim not in self.indices]
        added = len(self.shape) - len(dims)
        return {dim: i + added * (i >= self.start) for i, dim in enumerate(dims)}


class _Division(NamedTuple):
    x: Layout
    picked: Layout
    crossing: tuple[int, ...]  # the mesh's dims that divide an indexed dim of `x`
    operands: list[tuple[Tensor, Layout]]  # this rank's indices, and then any values


def _placed_for(
    mesh: DeviceMesh, lookup: Lookup, values: Tensor | None, writes: bool
) -> tuple[Layout, Layout]:
    """The layouts in which to take `x` and the picked elements."""
    x, shape, kept = layout_of(spec_on(mesh, lookup.x)), lookup.shape, lookup.kept
    own = {place: dim for dim, place in kept.items()}
    of_x, of_picked = list(x.placements), []
    for i, p in enumerate(x.placements):
        divided = [
            q.dim + end - tensor.ndim
            for tensor, end in _operands(lookup, values)[::-1]
            if isinstance(q := spec_on(mesh, tensor).placements[i], Shard)
            and tensor.shape[q.dim] > 1
        ]
        if not isinstance(p, Shard):
            place = divided[0] if divided else None
            if place is not None and place in own:
                of_x[i] = Shard(own[place])
        elif p.dim in kept:
            place = kept[p.dim]
        else:
            free = [dim for dim, size in enumerate(shape) if dim not in own and size > 1]
            longest = max(free, key=shape.__getitem__, default=None)
            # One element of each row, such as the last token's, is more use on every rank.
            is_small = math.prod(shape) * x.shape[p.dim] <= math.prod(x.shape)
            stays_whole = not divided and (writes or is_small)
            place = None if stays_whole else next((d for d in divided if d in free), longest)
        of_picked.append(Replicate() if place is None else Shard(place))
    return x.placed(of_x), Layout.get(mesh, of_picked, shape)


def _operands(lookup: Lookup, values: Tensor | None) -> list[tuple[Tensor, int]]:
    """Each with the number of the picked elements' dims to which it is broadcast."""
    indices = [(index, lookup.end) for index in lookup.indices.values()]
    return indices if values is None else [*indices, (values, len(lookup.shape))]


def _part(tensor: Tensor, layout: Layout) -> Tensor:
    spec = spec_on(layout.mesh, tensor)
    return moved(local_of(tensor), spec, placed(spec, layout.placements))


def _divide(lookup: Lookup, values: Tensor | None, x: Layout, picked: Layout) -> _Division:
    operands = []
    for tensor, end in _operands(lookup, values):
        first = end - tensor.ndim
        own = {first + d: d for d, n in enumerate(tensor.shape) if n == picked.shape[first + d]}
        placements = renumbered(picked, own.get)
        layout = Layout.get(x.mesh, placements, tensor.shape)
        operands.append((_part(tensor, layout), layout))
    division = _Division(x, picked, x.mesh_dims(*lookup.indices), operands)
    if division.crossing and lookup.x.device.type == "cpu":
        _check_bounds(lookup, division)
    return division


def _check_bounds(lookup: Lookup, division: _Division) -> None:
    """One rank's kernel would raise, and the rest would wait. An accelerator ends the process."""
    wrong = []
    for dim, (index, _) in zip(lookup.indices, division.operands, strict=False):
        size = division.x.shape[dim]
        wrong.append(int(((index < -size * lookup.wraps) | (index >= size)).any()))
    if any(layout.dividing for _, layout in division.operands):
        wrong = largest(division.x.mesh, wrong)
    for dim, is_wrong in zip(lookup.indices, wrong, strict=True):
        if is_wrong:
            size = division.x.shape[dim]
            raise IndexError(f"an index is out of bounds for dimension {dim} with size {size}")


def _from_start(lookup: Lookup, dim: int, index: Tensor) -> Tensor:
    index = index.to(lookup.x.device)
    return index.where(index >= 0, index + lookup.x.shape[dim]) if lookup.wraps else index


def _localized(lookup: Lookup, indices: Sequence[Tensor], spans: Box, spare: bool) -> list[Tensor]:
    """Indices into a part. Those of other parts go to a `spare` one past its end, or else to 0."""
    found = []
    for dim, index in zip(lookup.indices, indices, strict=False):
        span, size = spans[dim], lookup.x.shape[dim]
        if len(span) < size:
            index = _from_start(lookup, dim, index)
            is_valid = (index >= 0) & (index < size)
            index = (index - span.start).where(_within(index, span), len(span) * spare)
            index = index.where(is_valid, size + 1)  # so that the kernel still refuses it
        found.append(index)
    return found


def _within(index: Tensor, span: range) -> Tensor:
    return (index >= span.start) & (index < span.stop)


def _visits(
    division: _Division, mesh_dims: Sequence[int], in_order: bool
) -> Iterator[tuple[int, list[Tensor]]]:
    """Each peer's position and operands, in ascending order or, which is faster, around a ring."""
    peers, coordinates = division.x.peers(mesh_dims)
    count, me = len(coordinates), peers.me
    for step in range(count):
        guest = step if in_order else (me - step) % count
        hosts = range(count * (guest == me)) if in_order else [(me + step) % count]
        operands = []
        for mine, layout in division.operands:
            if layout.dividing.isdisjoint(mesh_dims):
                operands.append(mine)
            else:
                shape = sizes_of(layout.spans_at(coordinates[guest]))
                operands.append(_swap(peers, mine, hosts, guest, shape))
        yield guest, operands


def _swap(
    peers: Peers, mine: Tensor, hosts: Sequence[int], guest: int, shape: Sequence[int]
) -> Tensor:
    """Sends `mine` to each of `hosts`, and returns what `guest` sends, which has this shape."""
    others = [peers.ranks[host] for host in hosts if host != peers.me]
    sent = packed(mine) if others else mine
    theirs = mine if guest == peers.me else mine.new_empty(shape)
    receives = [] if guest == peers.me else [(peers.ranks[guest], theirs)]
    send_and_receive(peers, mine.device, [(rank, sent) for rank in others], receives)()
    return theirs


def read(move: Move, lookup: Lookup, pick: Callable[..., Tensor]) -> DTensor:
    """`pick` takes a local tensor and then its indices."""
    division = _divide(lookup, None, *_placed_for(move.mesh, lookup, None, writes=False))
    x, picked, crossing, operands = division
    local, target = _part(lookup.x, x), layout_like(move.expected, x, picked.placements)
    mine = [index for index, _ in operands]
    if not crossing:
        return target.wrap(pick(local, *mine))
    peers, coordinates = x.peers(crossing)
    out = target.empty(local)
    for guest, indices in _visits(division, crossing, in_order=False):
        if local.numel():
            answer = pick(local, *_localized(lookup, indices, x.spans, spare=False))
        else:
            answer = local.new_empty(sizes_of(picked.spans_at(coordinates[guest])))
        host = (2 * peers.me - guest) % len(coordinates)  # It has just had this rank's indices.
        answer, spans = (
            _swap(peers, answer, [guest], host, out.shape),
            x.spans_at(coordinates[host]),
        )
        has = out.new_ones((), dtype=torch.bool)
        for dim, index in zip(lookup.indices, mine, strict=True):
            has = has & _within(_from_start(lookup, dim, index), spans[dim])
        torch.where(has[(..., *[None] * (out.ndim - lookup.end))], answer, out, out=out)
    return target.wrap(out)


def _is_activation(total: Layout, terms: Layout) -> bool:
    """Whether a sum over the ranks is no smaller than its terms, and so is no reduction."""
    origin = current_origin()
    # What backward sums is the gradient of a tensor that was whole in forward.
    is_forward = origin is not None and not origin.backward
    return is_forward and math.prod(total.shape) >= math.prod(terms.shape) > 1


def write(
    move: Move,
    lookup: Lookup,
    values: Tensor | None,
    put: Callable[..., object],
    adds: bool,
    in_place: bool,
) -> Any:
    """`put` takes a local tensor, its indices and then any values, and writes to the first."""
    given = layout_of(spec_on(move.mesh, lookup.x))
    x, picked = _placed_for(move.mesh, lookup, values, writes=True)
    # Along these dims of the mesh, every rank has values for one and the same part.
    groups = [move.mesh.get_group(i) for i in sorted(picked.dividing - x.dividing)]
    if (in_place and x is not given) or (groups and not (adds and lookup.x.dtype in _SUMMABLE)):
        return NotImplemented
    if groups and _is_activation(x, picked):
        announce_gather(whole_bytes(spec_on(move.mesh, lookup.x)), "adding to a replicated tensor")
    division = _divide(lookup, values, x, picked)
    local, target = _part(lookup.x, x), layout_like(move.expected, x, x.placements)
    out = local if in_place else target.empty(local).copy_(local)
    shape = [n + (d in lookup.indices and n < x.shape[d]) for d, n in enumerate(x.local_shape)]
    own = tuple(map(slice, x.local_shape))
    work = local.new_zeros(shape) if division.crossing or groups else out
    if work is not out and not groups:
        work[own] = local
    # Of two writes to one element the later stands, as it does in one process on cpu.
    senders = [i for i in division.crossing if i in picked.dividing]
    visits = _visits(division, senders, in_order=not adds)
    for _, operands in visits if senders else [(0, [mine for mine, _ in division.operands])]:
        indices = _localized(lookup, operands, x.spans, spare=True)
        put(work, *indices, *operands[len(indices) :])
    if groups:
        out.add_(all_reduce(work, groups)[own])
    elif work is not out:
        out.copy_(work[own])
    if not in_place:
        return target.wrap(out)
    pass_on(lookup.x)
    return lookup.x
