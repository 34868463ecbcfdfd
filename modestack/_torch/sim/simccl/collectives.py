"""c10d's operators: the arguments that NCCL refuses, and the messages that each call stands for.

NCCL is given an address and a count. So most tensors travel in the order of their memory, and two
ranks whose tensors have different memory formats get each other's values in the wrong places.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from modestack._torch import private_names
from modestack._torch.sim import memory
from modestack._torch.sim.simccl.backend import Backend, Work
from modestack._torch.sim.simccl.streams import Message, Plan

with private_names():
    from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

_DTYPES = (
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz),
)
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}
_BUFFERED = 128 * 1024  # bytes: such a send fits NCCL's buffer, and ends before it is received

Parts = Sequence[Tensor | None]  # one for each rank


def _host(tensor: Tensor) -> Tensor:
    if tensor.device.type != "sim" or tensor.layout is not torch.strided:
        raise ValueError(f"simccl: tensors must be dense and on sim, not on {tensor.device}")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"simccl: {tensor.dtype} is not supported, because NCCL has no such type")
    return memory.on_host(tensor)


def _memory(tensor: Tensor, any_order: bool = False) -> Tensor:
    """The tensor's elements on the host, in the order of their addresses."""
    host = _host(tensor)
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    if not any(host.is_contiguous(memory_format=known) for known in formats):
        if not any_order:
            raise ValueError("simccl: tensors must be contiguous, as for NCCL")
        if not is_dense(host):
            raise ValueError("simccl: tensors must be non-overlapping and dense, as for NCCL")
    return host.as_strided((host.numel(),), (1,))


def _one(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise RuntimeError(f"simccl: expected one tensor, as NCCL does, but got {len(tensors)}")
    return tensors[0]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class _Planner:
    """A method for each operator, with the schema's names. Each returns the call's outputs."""

    def __init__(self, name: str, group: Backend) -> None:
        self.plan = Plan(name)
        self.rank, self.size = group.rank(), group.size()
        self.is_coalesced = False

    def _exchange(self, outgoing: Parts, incoming: Parts, detail: str = "") -> None:
        """Every rank hears from every other, with data or without, so any mismatch is found."""
        if len(outgoing) != self.size or len(incoming) != self.size:
            raise ValueError(f"simccl: {self.plan.name} needs {self.size} tensors in a list")
        signature = self.plan.name + detail
        for peer in range(self.size):
            self.plan.sends.append(Message(peer, "collective", signature, outgoing[peer]))
            self.plan.receives.append(Message(peer, "collective", signature, incoming[peer]))

    def _only(self, rank: int, tensor: Tensor) -> Parts:
        if not 0 <= rank < self.size:
            raise ValueError(f"simccl: invalid root rank {rank} in a group of {self.size}")
        return [tensor if peer == rank else None for peer in range(self.size)]

    def _split(self, whole: Tensor, part: Tensor) -> Parts:
        if whole.dtype != part.dtype:
            raise TypeError("simccl: the input and the output must have the same type")
        if whole.numel() != part.numel() * self.size:
            raise ValueError(
                f"simccl: {self.plan.name} needs {self.size} times {part.numel()} elements, "
                f"not {whole.numel()}"
            )
        return whole.view(self.size, part.numel()).unbind()

    def _reduce(
        self, outgoing: Parts, out: Tensor | None, reduce_op: Any, detail: str = ""
    ) -> None:
        kind = dist.ReduceOp.RedOpType(reduce_op.op())
        if kind.name == "PREMUL_SUM":  # its factor does not reach a kernel written in Python
            raise NotImplementedError("simccl lacks ReduceOp.PREMUL_SUM, although NCCL has it")
        dtype = next(part.dtype for part in outgoing if part is not None)
        refused = (
            kind.name not in _COMBINE
            or (kind.name == "AVG" and dtype == torch.bool)
            or "fnuz" in str(dtype)
        )
        if refused:
            raise ValueError(f"simccl: NCCL cannot use ReduceOp.{kind.name} on {dtype}")
        terms = [None if out is None else torch.empty_like(out) for _ in range(self.size)]
        self._exchange(outgoing, terms, f"{detail} with {kind.name} of {dtype}")
        if out is not None:
            self.plan.finish.append(functools.partial(_combine, kind.name, terms, out))

    def allreduce_(self, tensors: list[Tensor], reduce_op: Any, **_: Any) -> list[Tensor]:
        data = _memory(_real(_one(tensors)))
        self._reduce([data] * self.size, data, reduce_op)
        return tensors

    def allreduce_coalesced_(self, tensors: list[Tensor], reduce_op: Any, **_: Any) -> list[Tensor]:
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise TypeError("simccl: tensors must have identical type, as for NCCL")
        for tensor in tensors:
            data = _memory(tensor, any_order=True)
            self._reduce([data] * self.size, data, reduce_op)
        return tensors

    def reduce_(
        self, tensors: list[Tensor], reduce_op: Any, root_rank: int, **_: Any
    ) -> list[Tensor]:
        data = _memory(_real(_one(tensors)))
        outgoing = self._only(root_rank, data)
        self._reduce(outgoing, outgoing[self.rank], reduce_op, f" to {root_rank}")
        return tensors

    def broadcast_(self, tensors: list[Tensor], root_rank: int, **_: Any) -> list[Tensor]:
        incoming = self._only(root_rank, _memory(_real(_one(tensors))))
        outgoing = [incoming[self.rank]] * self.size
        if self.rank == root_rank:  # its tensor is only read
            outgoing[root_rank], incoming = None, [None] * self.size
        self._exchange(outgoing, incoming, f" from {root_rank}")
        return tensors

    def allgather_(
        self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], **_: Any
    ) -> list[Tensor]:
        outputs, source = _one(output_tensors), _one(input_tensors)
        data = _memory(source)
        # NCCL copies through a buffer if the sizes are equal, and otherwise broadcasts each.
        self.is_coalesced = len({out.shape for out in outputs}) > 1
        if self.is_coalesced:
            self._exchange([data] * self.size, [_memory(out, any_order=True) for out in outputs])
        else:
            self._exchange([_host(source)] * self.size, [_host(out) for out in outputs])
        return list(outputs)

    def _allgather_base_(
        self, output_tensor: Tensor, input_tensor: Tensor, **_: Any
    ) -> list[Tensor]:
        data = _memory(input_tensor)
        self._exchange([data] * self.size, self._split(_memory(output_tensor), data))
        return [output_tensor]

    def allgather_into_tensor_coalesced_(
        self, outputs: list[Tensor], inputs: list[Tensor], **_: Any
    ) -> list[Tensor]:
        for out, source in zip(outputs, inputs, strict=True):
            self._allgather_base_(out, source)
        return outputs

    def reduce_scatter_(
        self,
        output_tensors: list[Tensor],
        input_tensors: list[list[Tensor]],
        reduce_op: Any,
        **_: Any,
    ) -> list[Tensor]:
        sources, out = _one(input_tensors), _memory(_one(output_tensors))
        self.is_coalesced = len({source.shape for source in sources}) > 1
        parts = [_memory(s, any_order=True) if self.is_coalesced else _host(s) for s in sources]
        self._reduce(parts, out, reduce_op)
        return output_tensors

    def _reduce_scatter_base_(
        self, output_tensor: Tensor, input_tensor: Tensor, reduce_op: Any, **_: Any
    ) -> list[Tensor]:
        # NCCL does not check these two, and would use memory that is not theirs if they had gaps.
        out = _memory(output_tensor, any_order=True)
        self._reduce(self._split(_memory(input_tensor, any_order=True), out), out, reduce_op)
        return [output_tensor]

    def reduce_scatter_tensor_coalesced_(
        self, outputs: list[Tensor], inputs: list[Tensor], reduce_op: Any, **_: Any
    ) -> list[Tensor]:
        for out, source in zip(outputs, inputs, strict=True):
            self._reduce_scatter_base_(out, source, reduce_op)
        return outputs

    def gather_(
        self,
        output_tensors: list[list[Tensor]],
        input_tensors: list[Tensor],
        root_rank: int,
        **_: Any,
    ) -> list[Tensor]:
        outputs = _one(output_tensors) if self.rank == root_rank else []
        incoming: Parts = [_memory(out, any_order=True) for out in outputs] or [None] * self.size
        outgoing = self._only(root_rank, _memory(_one(input_tensors)))
        self._exchange(outgoing, incoming, f" to {root_rank}")
        return list(outputs)

    def scatter_(
        self,
        output_tensors: list[Tensor],
        input_tensors: list[list[Tensor]],
        root_rank: int,
        **_: Any,
    ) -> list[Tensor]:
        sources = _one(input_tensors) if self.rank == root_rank else []
        outgoing: Parts = [_memory(s, any_order=True) for s in sources] or [None] * self.size
        incoming = self._only(root_rank, _memory(_one(output_tensors), any_order=True))
        self._exchange(outgoing, incoming, f" from {root_rank}")
        return output_tensors

    def alltoall_(
        self, output_tensors: list[Tensor], input_tensors: list[Tensor], **_: Any
    ) -> list[Tensor]:
        self._exchange([*map(_memory, input_tensors)], [*map(_memory, output_tensors)])
        return output_tensors

    def alltoall_base_(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        **_: Any,
    ) -> list[Tensor]:
        def parts(tensor: Tensor, rows: list[int]) -> Parts:
            rows = rows or [len(tensor) // self.size] * self.size
            if sum(rows) != len(tensor):
                raise RuntimeError(f"simccl: {len(tensor)} rows cannot be split into {rows}")
            return list(_memory(tensor).view(tensor.shape).split(rows))

        self._exchange(parts(input, input_split_sizes), parts(output, output_split_sizes))
        return [output]

    def barrier(self, **_: Any) -> list[Tensor]:
        self._exchange([None] * self.size, [None] * self.size)
        return []

    def send(self, tensors: list[Tensor], dst: int, **_: Any) -> list[Tensor]:
        self._transfer(self.plan.sends, self.plan.receives, _one(tensors), dst)
        return tensors

    def recv_(self, tensors: list[Tensor], src: int, **_: Any) -> list[Tensor]:
        self._transfer(self.plan.receives, self.plan.sends, _one(tensors), src)
        return tensors

    def _transfer(self, way: list[Message], back: list[Message], tensor: Tensor, peer: int) -> None:
        if not 0 <= peer < self.size:
            raise ValueError(f"simccl: invalid peer {peer} in a group of {self.size}")
        data = _memory(tensor, any_order=True)
        way.append(Message(peer, "send", "a message", data))
        if data.nbytes > _BUFFERED:
            back.append(Message(peer, "ready", "a receive"))

    def _unsupported(self, **_: Any) -> list[Tensor]:
        raise NotImplementedError(f"simccl does not support {self.plan.name}, as NCCL does not")

    allgather_coalesced_ = recv_any_source_ = _unsupported


def _combine(kind: str, terms: list[Any], out: Tensor) -> None:
    if out.dtype.is_floating_point and out.itemsize == 1:  # the cpu has no arithmetic in float8
        terms = [term.float() for term in terms]
    total = functools.reduce(_COMBINE[kind], terms)
    if kind == "AVG":
        total = total.div(len(terms), rounding_mode=None if out.is_floating_point() else "trunc")
    out.copy_(total)


# The name of each, as errors give it.
OPERATORS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "allgather_coalesced_": "all_gather_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "gather_": "gather",
    "scatter_": "scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "a receive from any source",
}


def run(operator: str, group: Backend, arguments: dict[str, Any]) -> Work | None:
    planner = _Planner(OPERATORS[operator], group)
    try:
        outputs = getattr(planner, operator)(**arguments)
    except (RuntimeError, TypeError, ValueError) as error:
        group.refuse(error)
        return None
    peer = arguments.get("dst", arguments.get("src"))
    return group.run(
        planner.plan, outputs, arguments.get("async_op", True), peer, planner.is_coalesced
    )
