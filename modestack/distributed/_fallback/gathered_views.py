"""Views that the shards cannot give, such as a slice of the sharded dim.

Such a view is taken of a gathered copy of its source. A write to either would be lost to the
other, so the two are linked by their storages, which all further views share, and each
write is passed on at once.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from modestack._torch import dtensor
from modestack._torch.dtensor import Spec
from modestack.distributed._base.layout import dense_stride, memory_order
from modestack.distributed._base.rank_checks import largest
from modestack.distributed._fallback.redistribute import local_of, move


class _Link(NamedTuple):
    """Where a copy came from. It must not keep the copy alive, so it holds only its geometry."""

    source: Tensor
    source_spec: Spec
    spec: Spec
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def copy_in(self, storage: UntypedStorage) -> Tensor:
        return self.source.new_empty(0).set_(storage, 0, self.shape, self.stride)


class _Copies:
    """The gathered copies of one storage, under numbers that are the same on every rank."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.count = 0
        self.storages: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()

    def add(self, storage: UntypedStorage) -> None:
        self.storages[self.count] = storage
        self.count += 1

    def in_use(self) -> list[UntypedStorage]:
        # Ranks collect garbage at different times, but a copy that one has freed is unreachable
        # on all of them.
        alive = dict(self.storages)
        freed = largest(self.mesh, [number not in alive for number in range(self.count)])
        return [storage for number, storage in sorted(alive.items()) if not freed[number]]


_links: WeakKeyDictionary[UntypedStorage, _Link] = WeakKeyDictionary()
_copies: WeakKeyDictionary[UntypedStorage, _Copies] = WeakKeyDictionary()


def gathered_copy(tensor: DTensor, target: Spec) -> DTensor:
    """A copy of `tensor`, placed as `target`, that `pass_on` keeps equal to it."""
    source, source_spec = dtensor.unwrap(tensor), dtensor.spec_of(tensor)
    order = memory_order(source_spec.stride)
    moved = move(source, source_spec, target)
    shape, stride = tuple(moved.shape), dense_stride(moved.shape, order)
    copy = moved.new_empty_strided(shape, stride).copy_(moved)
    whole_stride = dense_stride(target.shape, order)
    spec = dtensor.make_spec(target.mesh, target.placements, target.shape, whole_stride, copy.dtype)
    _link(copy.untyped_storage(), _Link(source, source_spec, spec, shape, stride))
    return dtensor.wrap(copy, spec)


def has_gathered_copy(tensor: Tensor) -> bool:
    """Whether a write to `tensor` would have to be passed on."""
    if not (_links or _copies) or tensor.layout != torch.strided:
        return False
    storage = local_of(tensor).untyped_storage()
    return storage in _links or storage in _copies


def pass_on(written: Tensor) -> None:
    """After a write, brings up to date everything that stands for the same memory."""
    if has_gathered_copy(written):
        storage = local_of(written).untyped_storage()
        _refresh_copies(storage)
        # A view of a gathered copy may have been gathered in its turn, so the write goes up the
        # chain, and at each step down to the source's other copies.
        while link := _links.get(storage):
            link.source.copy_(move(link.copy_in(storage), link.spec, link.source_spec))
            came_from, storage = storage, link.source.untyped_storage()
            _refresh_copies(storage, but=came_from)


def _link(storage: UntypedStorage, link: _Link) -> None:
    _links[storage] = link
    _copies.setdefault(link.source.untyped_storage(), _Copies(link.spec.mesh)).add(storage)


def _refresh_copies(source: UntypedStorage, but: UntypedStorage | None = None) -> None:
    # The live copies are linked afresh, so that the numbers of freed ones do not pile up.
    copies = _copies.pop(source, None)
    for storage in copies.in_use() if copies else ():
        link = _links[storage]
        _link(storage, link)
        if storage is not but:
            link.copy_in(storage).copy_(move(link.source, link.source_spec, link.spec))
            _refresh_copies(storage)
