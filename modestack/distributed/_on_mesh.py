"""`on_mesh`: every handler, in one mode."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import override

import modestack as ms
from modestack._callsite import warn
from modestack._torch.dynamo import is_dynamo_compiling
from modestack._torch.scripts import wrap_script_calls
from modestack._torch.sync_batch_norm import redirect_sync_batch_norm
from modestack._torch.trees import replaced
from modestack.distributed._base.backward_pass import preparations, watch_backward_passes
from modestack.distributed._base.checkpoints import note_block
from modestack.distributed._base.gathers import allowing_gathers
from modestack.distributed._base.groups import MISORDERED, misordered_dims
from modestack.distributed._base.layout import as_regular
from modestack.distributed._base.origin import Strict
from modestack.distributed._compile.inputs import guard_tensors_of
from modestack.distributed._ops.attention import Attention
from modestack.distributed._ops.by_sample import BySample
from modestack.distributed._ops.convolution import Convolution
from modestack.distributed._ops.convolution_gradients import ConvolutionGradients
from modestack.distributed._ops.late_hooks import hook_late_nodes
from modestack.distributed._ops.linear import Linear
from modestack.distributed._ops.losses import Losses
from modestack.distributed._ops.mesh_mode import handles_shards
from modestack.distributed._ops.multi_head_attention import MultiHeadAttention
from modestack.distributed._ops.norms import Norms
from modestack.distributed._ops.padding import Padding
from modestack.distributed._ops.pooling import Pooling
from modestack.distributed._ops.reductions import Reductions
from modestack.distributed._ops.scripts import run_script
from modestack.distributed._ops.sync_batch_norm import run_sync_batch_norm
from modestack.distributed._ops.upsampling import Upsampling


class on_mesh(
    Attention,
    BySample,
    Convolution,
    ConvolutionGradients,
    Linear,
    Losses,
    MultiHeadAttention,
    Norms,
    Padding,
    Pooling,
    Reductions,
    Upsampling,
):
    """Inside this block, torch calls on DTensors give the results and gradients of one process.

    Every rank of `mesh` must make the same calls. A regular tensor that meets a DTensor counts as
    replicated, random ones agree across the ranks, and the default device is this rank's.
    `backward()` may run after the block. Blocks nest, and the innermost decides. Like any mode,
    it belongs to the thread that entered it.

    With `check`, each regular tensor that meets a DTensor is first compared across the ranks,
    as are the arguments of `shard` and `from_local`, and the shapes of DTensors made elsewhere.
    Whenever a rank gets a whole activation there is a `GatherWarning`. With `strict="all"` that is
    an error instead, and with `strict=True` it is one for an operator that has no sharding rule.
    """

    def __init__(self, mesh: DeviceMesh, *, check: bool = False, strict: Strict = False) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"on_mesh takes a DeviceMesh, not {type(mesh).__name__}")
        if isinstance(strict, str) and strict != "all":
            raise ValueError(f'strict must be False, True or "all", not {strict!r}')
        super().__init__(mesh, check=check, strict=strict)
        self._device = ms.device(_own_device(mesh.device_type))
        _watch_what_no_mode_sees()
        if not is_dynamo_compiling():
            guard_tensors_of(mesh)
        if misordered_dims(mesh):
            warn(MISORDERED.format(mesh), UserWarning)

    @override
    def __enter__(self) -> on_mesh:
        if not is_dynamo_compiling():
            note_block()
        self._device.__enter__()
        try:
            super().__enter__()
        except BaseException:
            self._device.__exit__(None, None, None)
            raise
        return self

    @override
    def __exit__(self, *exception: Any) -> None:
        try:
            super().__exit__(*exception)
        finally:
            self._device.__exit__(*exception)
        self._hook_last_functions()

    @override
    def __repr__(self) -> str:
        return f"on_mesh({self.mesh}, check={self.check}, strict={self.strict!r})"

    @override
    def cache_key(self) -> Any:
        return self.mesh, self.check, self.strict

    @handles_shards(Tensor.tolist, Tensor.__format__)
    def read(self, call: ms.Call) -> Any:
        """torch refuses `x.tolist()` and `f"{loss:.3f}"` for every subclass of Tensor."""
        tensor, *rest = call.args
        if rest and tensor.ndim:
            return call.proceed()
        return call.func(_asked_for(tensor).detach(), *rest)

    @handles_shards(Tensor.numpy, Tensor.__array__, torch.tensor)
    def copy_out(self, call: ms.Call) -> Any:
        """These read a tensor's memory, and a DTensor's is in its parts."""
        args, kwargs = replaced((call.args, call.kwargs), _asked_for)
        return call.func(*args, **kwargs)

    @handles_shards(torch.as_tensor, torch.asarray, Tensor.new_tensor)
    def from_items(self, call: ms.Call) -> Any:
        """These read the memory of a list's items, and leave a tensor to operators."""

        def readable(value: object) -> Any:
            return value if isinstance(value, Tensor) else replaced(value, _asked_for)

        kwargs = {name: readable(value) for name, value in call.kwargs.items()}
        return self.dispatch(call.func, *map(readable, call.args), **kwargs)


@functools.cache
def _watch_what_no_mode_sees() -> None:
    watch_backward_passes()
    preparations.append(functools.partial(hook_late_nodes, on_mesh))
    wrap_script_calls(run_script)
    redirect_sync_batch_norm(run_sync_batch_norm)


def _asked_for(tensor: Tensor) -> Tensor:
    """The whole, for a call that says as plainly as `full_tensor()` that it wants that."""
    with allowing_gathers():
        return as_regular(tensor)


def _own_device(kind: str) -> torch.device:
    """Building a mesh makes the rank's own accelerator the current one."""
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, torch.get_device_module(kind).current_device())
