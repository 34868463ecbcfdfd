"""Views that the shards cannot give, such as a slice of the sharded dim.

Such a view is a copy of its source, moved between the ranks or gathered. A write to either would
be lost to the other, so the two are linked by their storages, which all further views share, and
each write is passed on at once.

A link keeps neither end alive, or a copy that is saved for backward would cost twice its size.
Copies of a source that has been freed may still overlap, so a write rebuilds it for a moment.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from modestack._torch import dtensor
from modestack._torch.autograd import is_view
from modestack._torch.disable import without_torch_function
from modestack._torch.dtensor import Spec
from modestack.distributed._base.layout import dense_stride, memory_order
from modestack.distributed._base.rank_checks import largest
from modestack.distributed._fallback.redistribute import local_of, move
from modestack.distributed._fallback.unseen_writes import warn_of_unseen_writes

# Fills its first argument, or the region of it that the link covers, from its second.
Fill = Callable[[Tensor, Tensor], object]


class _Place:
    """Where a local tensor lies in its storage, with no hold on that."""

    def __init__(self, local: Tensor) -> None:
        self._geometry = local.storage_offset(), local.shape, local.stride()
        # Unlike a new tensor, this has any lazy conjugation.
        self._like: Tensor = local.detach().set_()  # type: ignore[call-overload]

    def inside(self, storage: UntypedStorage) -> Tensor:
        return self._like.detach().set_(storage, *self._geometry)


class _Link(NamedTuple):
    source: _Memory
    read: _Place  # in the source's storage
    copy: _Place
    refresh: Fill
    write_back: Fill | None
    kept: UntypedStorage | None  # the source's, if this copy could not help to rebuild it


class _Family:
    """A storage, its copies and theirs, under numbers that are the same on every rank."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.count = 0
        self.writes = 0  # those that have been passed on
        self.members: WeakValueDictionary[int, _Memory] = WeakValueDictionary()

    def add(self, memory: _Memory) -> None:
        self.members[self.count] = memory
        self.count += 1

    def in_use(self) -> _Storages:
        """The members that have not been freed, each after its source."""
        # Ranks collect garbage at different times, but a storage that one has freed is unreachable
        # on all of them.
        members = dict(self.members)
        storages = {number: memory.storage() for number, memory in members.items()}
        freed = largest(self.mesh, [storages.get(number) is None for number in range(self.count)])
        used = {
            members[n]: s for n, s in sorted(storages.items()) if s is not None and not freed[n]
        }
        # Those that still matter are numbered afresh, so that the numbers do not pile up.
        self.count, self.members = 0, WeakValueDictionary()
        for memory in dict.fromkeys(m for member in used for m in reversed(member.ancestry())):
            self.add(memory)
        return used


class _Memory:
    """Stands for a storage, and outlives it for as long as there are copies of it."""

    def __init__(self, storage: UntypedStorage, family: _Family, link: _Link | None) -> None:
        self.storage = weakref.ref(storage)
        self.nbytes, self.device = storage.nbytes(), storage.device
        self.family, self.link = family, link
        family.add(self)
        _memories[storage] = self

    def allocate(self) -> UntypedStorage:
        return torch.empty(self.nbytes, dtype=torch.uint8, device=self.device).untyped_storage()

    def ancestry(self) -> list[_Memory]:
        """This, its source, the source of that, and so on."""
        found = [self]
        while link := found[-1].link:
            found.append(link.source)
        return found


_Storages = dict[_Memory, UntypedStorage]

_memories: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()


def link_copy(
    copy: Tensor, source: Tensor, mesh: DeviceMesh, refresh: Fill, write_back: Fill | None
) -> None:
    """Has `pass_on` keep two local tensors equal. Every rank of `mesh` must make this call.

    `write_back` is None if the copy has some element twice, so that a write to it is an error.
    """
    warn_of_unseen_writes(_writes_passed_on)
    storage = source.untyped_storage()
    memory = _memories.get(storage) or _Memory(storage, _Family(mesh), None)
    kept = storage if write_back is None else None
    link = _Link(memory, _Place(source), _Place(copy), refresh, write_back, kept)
    _Memory(copy.untyped_storage(), memory.family, link)


def gathered_copy(tensor: DTensor, target: Spec) -> DTensor:
    """A copy of `tensor`, placed as `target`, that `pass_on` keeps equal to it."""
    source, spec = dtensor.unwrap(tensor), dtensor.spec_of(tensor)
    order = memory_order(spec.stride)
    moved = move(source, spec, target)
    copy = moved.new_empty_strided(moved.shape, dense_stride(moved.shape, order)).copy_(moved)

    def refresh(copy: Tensor, source: Tensor) -> None:
        copy.copy_(move(source, spec, target))

    def write_back(source: Tensor, copy: Tensor) -> None:
        source.copy_(move(copy, target, spec))

    link_copy(copy, source, spec.mesh, refresh, None if is_expanded(spec) else write_back)
    # With other strides, `contiguous` and `reshape` would alias where one process copies.
    whole = dtensor.make_spec(spec.mesh, target.placements, spec.shape, spec.stride, copy.dtype)
    return dtensor.wrap(copy, whole)


def is_expanded(spec: Spec) -> bool:
    return any(size > 1 and not step for size, step in zip(spec.shape, spec.stride, strict=True))


def has_gathered_copy(tensor: Tensor) -> bool:
    """Whether a write to `tensor` would have to be passed on."""
    if not _memories or tensor.layout != torch.strided:
        return False
    return local_of(tensor).untyped_storage() in _memories


@without_torch_function
def _writes_passed_on(tensor: Tensor) -> int | None:
    if not has_gathered_copy(tensor):
        return None
    family = _memories[local_of(tensor).untyped_storage()].family
    alive = [memory for memory in list(family.members.values()) if memory.storage() is not None]
    return family.writes if len(alive) > 1 else None


def is_copied_view(tensor: DTensor) -> bool:
    """Whether autograd takes `tensor` for a view, though its base has other memory."""
    if not _memories or not is_view(tensor):
        return False
    memory = _memories.get(dtensor.unwrap(tensor).untyped_storage())
    return memory is not None and memory.link is not None


def pass_on(written: Tensor) -> None:
    """After a write, brings up to date everything that stands for the same memory."""
    if not has_gathered_copy(written):
        return
    storage = local_of(written).untyped_storage()
    changed = _memories[storage]
    changed.family.writes += 1
    used = changed.family.in_use()
    if len(used) == 1:
        del _memories[storage]
        return
    ancestry = changed.ancestry()
    others = [memory for memory in used if memory not in ancestry]
    root = ancestry[-1]
    if root not in used:  # It is put together from its nearest copies, before the write reaches it.
        nearest = [memory for memory in others if used.keys().isdisjoint(memory.ancestry()[1:])]
        used[root] = root.allocate()
        for memory in nearest:
            _write_up(memory, dict(used))
    _write_up(changed, used)
    for memory in others:
        _refresh(memory, used[memory], used)


def _write_up(memory: _Memory, storages: _Storages) -> None:
    """Writes a copy to its source, that to its own source, and so on."""
    while link := memory.link:
        if link.write_back is None:
            raise NotImplementedError(
                "on_mesh cannot write through this view of a sharded tensor: it comes from unfold "
                "or expand, so several ranks have copies of one element. Clone it first."
            )
        source = _storage_of(link.source, storages)
        link.write_back(link.read.inside(source), link.copy.inside(storages[memory]))
        memory = link.source


def _refresh(memory: _Memory, storage: UntypedStorage, storages: _Storages) -> None:
    link = memory.link
    assert link is not None
    link.refresh(link.copy.inside(storage), link.read.inside(_storage_of(link.source, storages)))


def _storage_of(memory: _Memory, storages: _Storages) -> UntypedStorage:
    """A copy that has been freed is made again from its source."""
    if memory not in storages:
        storages[memory] = memory.allocate()
        _refresh(memory, storages[memory], storages)
    return storages[memory]
