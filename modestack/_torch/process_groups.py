"""What a process group can carry, and gloo groups that only their members help to make."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from modestack._torch import private_names

with private_names():
    from torch._C._distributed_c10d import PrefixStore, _register_process_group
    from torch.distributed.distributed_c10d import _get_default_store, _world


def has_cpu_backend(group: dist.ProcessGroup) -> bool:
    return any(device.type == "cpu" for device in group._device_types)


def new_gloo_group(ranks: Sequence[int], like: dist.ProcessGroup) -> dist.ProcessGroup:
    """A group of these global ranks, each of which must make this call, with `like`'s timeout.

    `dist.new_group` names a group after the number that were made before it. Calling it on some
    ranks alone would change the names of the user's later groups there, and so make them hang.
    """
    # The name goes into the store's keys, which are too short to list thousands of ranks.
    name = f"modestack:{hashlib.sha256(str(list(ranks)).encode()).hexdigest()}"
    options: Any = like._get_backend(like._device_types[0]).options
    store = PrefixStore(name, _get_default_store())
    rank, size = ranks.index(dist.get_rank()), len(ranks)
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(store, rank, size, options._timeout)
    group._register_backend(torch.device("cpu"), gloo, backend)
    group._set_default_backend(gloo)
    # DTensor's collectives find a group by its name, and torch forgets both of these entries
    # when the default group is destroyed.
    group._set_group_name(name)  # type: ignore[arg-type]
    _register_process_group(name, group)  # type: ignore[arg-type]
    _world.pg_group_ranks[group] = {member: i for i, member in enumerate(ranks)}
    return group
