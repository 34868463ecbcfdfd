"""DTensor and collectives, as modes."""

from modestack import _pickles
from modestack.distributed._async.auto_wait import auto_wait
from modestack.distributed._async.comm_tensor import CommTensor
from modestack.distributed._base.gathers import GatherWarning
from modestack.distributed._base.report import report
from modestack.distributed._halo import halo
from modestack.distributed._on_mesh import on_mesh
from modestack.distributed._shard import from_local, local_slices, shard

__all__ = [
    "CommTensor",
    "GatherWarning",
    "auto_wait",
    "from_local",
    "halo",
    "local_slices",
    "on_mesh",
    "report",
    "shard",
]

_pickles.publish(__name__)
