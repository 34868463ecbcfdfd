"""The device and the meshes of a test that runs on several ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

# Three ranks have both ends and a middle, so the quick tests make do with them.
on_2_3_and_4_ranks = pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(2, marks=[pytest.mark.ranks(2), pytest.mark.slow]),
        pytest.param(3, marks=pytest.mark.ranks(3)),
        pytest.param(4, marks=[pytest.mark.ranks(4), pytest.mark.slow]),
    ],
)


_accelerator = torch.accelerator.current_accelerator(check_available=True)
DEVICE = _accelerator.type if _accelerator else "cpu"
BACKEND = dist.get_default_backend_for_device(DEVICE)


def mesh_of(shape, names):
    """Like `ms_mesh`, its groups have no backend for cpu tensors on an accelerator."""
    override = dict.fromkeys(names, BACKEND)
    return init_device_mesh(DEVICE, shape, mesh_dim_names=names, backend_override=override)


@functools.cache
def grid():
    """Four ranks, two by two."""
    return mesh_of((2, 2), ("rows", "columns"))


def randn(*shape, seed=0, dtype=torch.float64):
    """The same numbers on every rank and every device."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, dtype=dtype, generator=generator, device="cpu")
    return values.to(DEVICE, non_blocking=True)  # Some tests forbid a host sync.
