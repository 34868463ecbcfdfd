"""Random numbers that are the same on replicas and differ between shards.

Nothing is remembered between draws: each one starts from the generators' states alone. So
reseeding works at any time, and a checkpoint that restores those states redraws the same numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from modestack._torch.dynamo import is_higher_order
from modestack._torch.operators import Operator, operators_named
from modestack.distributed._base.checkpoints import warn_of_redraw
from modestack.distributed._base.rank_checks import digest, largest

# Python functions that draw, and have no operator of the same name to say so.
_DRAW_INSIDE = {
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.fractional_max_pool2d,
    F.fractional_max_pool2d_with_indices,
    F.fractional_max_pool3d,
    F.fractional_max_pool3d_with_indices,
    F.gumbel_softmax,
    F.multi_head_attention_forward,
    nn.init.kaiming_uniform_,
    torch.pca_lowrank,
    torch.svd_lowrank,
    torch.lobpcg,
}


@lru_cache(maxsize=4096)
def may_draw(func: Callable[..., object]) -> bool:
    """Whether a torch function can draw random numbers."""
    if is_higher_order(func):  # No mode sees the calls in its body.
        return True
    return func in _DRAW_INSIDE or any(op.is_random for op in operators_named(func))


def draws(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call does. Attention and RNN kernels are marked random even with no dropout."""
    if not op.is_random:
        return False
    switches = (op.argument(name, args, kwargs) for name in ("dropout_p", "dropout", "train"))
    return all(switch is None or switch for switch in switches)


@contextmanager
def common_stream(
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    device: torch.device,
    generator: torch.Generator | None,
) -> Iterator[None]:
    """Seeds the generator for one draw of a tensor with these placements, on every rank at once.

    If the ranks' generators agree and the tensor is not sharded, the draw is that of one process.
    """
    if device.type == "meta" or mesh.get_coordinate() is None:
        yield
        return
    get_state, reseed = _accessors(device, generator)
    mine = digest(get_state())
    sharded = [dim for dim, placement in enumerate(placements) if not placement.is_replicate()]
    # Only replicas have to agree, so dropout on a fully sharded tensor sends nothing.
    replicas = [dim for dim in range(mesh.ndim) if dim not in sharded]
    high, negated_low = largest(mesh, [mine, -mine], replicas)
    if high == -negated_low and not sharded:
        yield
        return

    warn_of_redraw()
    # Replicas share `high` and their place among the shards, so they draw alike.
    reseed(_mixed(high, 0, *(mesh.get_local_rank(dim) for dim in sharded)))
    try:
        yield
    finally:
        # Shards differ in size, so moving on by what was drawn would split generators that agree.
        reseed(_mixed(mine))


def _mixed(*numbers: int) -> int:
    return digest(torch.tensor(numbers, device="cpu"))


def _accessors(
    device: torch.device, generator: torch.Generator | None
) -> tuple[Callable[[], torch.Tensor], Callable[[int], object]]:
    """Functions that read the state of, and seed, the generator that a draw will use."""
    if generator is not None or device.type == "cpu":
        generator = generator or torch.default_generator
        return generator.get_state, generator.manual_seed
    module = torch.get_device_module(device)
    reseed = getattr(module, "manual_seed_all", None) or module.manual_seed
    return partial(module.get_rng_state, device), reseed
