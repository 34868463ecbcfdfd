"""DTensor and collectives, as modes."""

from modestack.distributed._halo import halo
from modestack.distributed._on_mesh import on_mesh
from modestack.distributed._shard import shard

__all__ = ["halo", "on_mesh", "shard"]
