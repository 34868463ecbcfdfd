"""A group's communicators, its batches, and the `Work` that a call returns."""

import itertools
import threading
import time
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from modestack._torch import private_names
from modestack._torch.collectives import PythonWork
from modestack._torch.sim import memory
from modestack._torch.sim.simccl.streams import Call, Communicator, Message, Plan, streams

with private_names():
    from torch._C._distributed_c10d import ProcessGroupGloo, _DistributedBackendOptions
    from torch.distributed.distributed_c10d import _world

_SIM = torch.device("sim")
_LAG = 0.1  # seconds for which `is_completed()` stays false, as if the device were behind the host
_FIRST_BATCH_PATIENCE = 15.0  # seconds after which a rank that has not come is taken to skip it

_numbers = itertools.count()
_backends: dict[str, "Backend"] = {}  # by group name: torch holds only their C++ part
_unsynchronized: WeakSet[Call] = WeakSet()
# NCCL blocks the host while it builds a communicator. Here the calls made meanwhile start late.
_connecting: Call | None = None


class Work(PythonWork):
    """As on NCCL, `wait()` makes the result safe to use, and `is_completed()` follows later."""

    def __init__(self, call: Call, outputs: list[Tensor], is_coalesced: bool) -> None:
        super().__init__()
        self._call, self._outputs, self._is_coalesced = call, outputs, is_coalesced
        self._waited: float | None = None
        self._completed = False
        self.hold_until_returned()

    @override
    def release(self) -> None:
        self._outputs = []

    @override
    def wait(self, timeout: timedelta | None = None) -> bool:
        self.returned()
        _wait(self._call, timeout.total_seconds() if timeout else None)
        self._waited = self._waited or time.monotonic()
        self._completed |= bool(timeout)  # with one, NCCL blocks the host
        return True

    @override
    def synchronize(self) -> None:
        self.wait()

    @override
    def is_completed(self) -> bool:
        call = self._call
        if call.done.is_set() and not self._completed:
            behind = time.monotonic() < max(call.ended, self._waited or 0) + _LAG
            self._completed = not behind or call not in _unsynchronized
        return self._completed

    @override
    def result(self) -> list[Tensor]:
        return self._outputs

    @override
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        self.returned()
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        call, outputs = self._call, self._outputs
        if self._is_coalesced:  # NCCL's holds no tensor, so it records no event and orders nothing
            future.set_result([])
            return future

        def complete() -> None:
            if call.failure is None:
                future.set_result(outputs)
            else:
                future.set_exception(dist.DistBackendError(call.failure))  # type: ignore[arg-type]

        # Its callbacks may wait for other collectives, so they cannot run on the streams' thread.
        streams().when_done(call, threading.Thread(target=complete, daemon=False).start)
        return future


def _wait(call: Call, timeout: float | None = None) -> None:
    with streams().waiting_for(call):
        if timeout is not None and not call.done.wait(timeout):
            streams().time_out(call, timeout)
        call.done.wait()
    if call.failure is not None:
        raise dist.DistBackendError(f"simccl: {call.failure}")


def synchronize() -> None:
    """A device's `synchronize` waits for NCCL's streams too."""
    for call in list(_unsynchronized):
        with streams().waiting_for(call):
            call.done.wait()
        _unsynchronized.discard(call)


class Backend(ProcessGroupGloo):
    """torch takes only a C++ class for a backend. Gloo serves, and finds the other processes."""

    supports_coalescing = True

    def __init__(self, options: _DistributedBackendOptions) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(options.store, rank, size, options.timeout)
        ours = f"{next(_numbers)} {streams().address}".encode().ljust(256)
        with memory.as_kernel():
            mine = torch.frombuffer(bytearray(ours), dtype=torch.uint8)
            everyone = [torch.empty_like(mine) for _ in range(size)]
            self.allgather([everyone], [mine]).wait()  # type: ignore[attr-defined]
            found = [bytes(theirs.tolist()).decode().rstrip() for theirs in everyone]
        members = options.global_ranks_in_group or range(size)
        self._everyone = Communicator(
            key=found[0],
            addresses={peer: text.partition(" ")[2] for peer, text in enumerate(found)},
            names={peer: f"rank {in_world}" for peer, in_world in enumerate(members)},
            rank=rank,
            timeout=options.timeout.total_seconds(),
        )
        for address in self._everyone.addresses.values():
            streams().connect(address)
        self.is_bound = False  # to a device, by `device_id=`, which makes NCCL connect at once
        self._connections: dict[str, Call] = {}
        self._joined_in_batch = torch.zeros(0, device=memory.CPU)
        self._batch: list[Plan | Exception] | None = None
        self._batch_is_async = True

    @override
    def name(self) -> str:
        return "simccl"

    def run(
        self, plan: Plan, outputs: list[Tensor], async_op: bool, peer: int | None, coalesced: bool
    ) -> Work | None:
        """Starts `plan`, which is a send or a receive if it has a `peer`."""
        if self._batch is not None:
            self._batch.append(plan)
            self._batch_is_async = async_op  # On NCCL the last member decides.
            return None
        communicator = self._everyone
        if peer is not None and not self.is_bound:  # these get a communicator for the two alone
            pair = sorted({peer, communicator.rank})
            addresses = {rank: communicator.addresses[rank] for rank in pair}
            key = f"{communicator.key} {pair}"
            communicator = communicator._replace(key=key, addresses=addresses)
        self._connect(communicator, plan.name)
        call = _submit(communicator, plan)
        if async_op:
            return Work(call, outputs, coalesced)
        _wait(call)
        return None

    def refuse(self, error: Exception) -> None:
        """Raises `error`, at the end of the batch if one is open.

        An error inside a batch would leave torch putting off the group's collectives for good.
        """
        if self._batch is None:
            raise error
        self._batch.append(error)

    def start_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Work | None:
        members, self._batch = self._batch, None
        if not members:
            return None
        plan = Plan("batch_isend_irecv")
        for member in members:
            if isinstance(member, Exception):
                raise member
            plan.sends += member.sends
            plan.receives += member.receives
            plan.finish += member.finish
        with memory.as_kernel():
            connection = self._connect(self._everyone, plan.name, in_batch=True)
            if connection is not None and connection.is_first_batch:
                self._require_every_rank(connection)
        call = _submit(self._everyone, plan)
        if self._batch_is_async:
            return Work(call, [], is_coalesced=True)
        _wait(call)
        return None

    def _connect(
        self, communicator: Communicator, name: str, in_batch: bool = False
    ) -> Call | None:
        """Builds the communicator on its first use. Returns the call that does, until it ends."""
        global _connecting
        if self.is_bound:
            return None
        if (known := self._connections.get(communicator.key)) is not None:
            return None if known.done.is_set() else known
        joined = torch.zeros(self.size(), dtype=torch.bool, device=memory.CPU)
        mine = torch.tensor(in_batch, device=memory.CPU)
        plan = Plan(f"the first {name}")
        for peer in communicator.addresses:
            plan.sends.append(Message(peer, "connect", "a connection", mine))
            plan.receives.append(Message(peer, "connect", "a connection", joined[peer]))
        call = self._connections[communicator.key] = Call(communicator, plan, _connecting)
        call.is_first_batch = in_batch
        streams().submit(call)
        if in_batch:
            self._joined_in_batch = joined
        else:
            _connecting = call
        return call

    def _require_every_rank(self, call: Call) -> None:
        patience = min(call.communicator.timeout, _FIRST_BATCH_PATIENCE)
        deadline, call.deadlock = time.monotonic() + patience, None
        with streams().waiting_for(call):
            while not (call.done.wait(0.05) or call.deadlock or time.monotonic() > deadline):
                pass
        if not call.done.is_set():
            why = call.deadlock or f"{call.missing()} did not come within {patience:g} s"
        else:
            joined = self._joined_in_batch.tolist()
            others = [name for peer, name in call.communicator.names.items() if not joined[peer]]
            if call.failure is None and not others:
                return
            why = call.failure or f"{', '.join(others)} skipped it"
        raise dist.DistBackendError(
            "simccl: every rank of a group must take part in its first batch_isend_irecv, which "
            f"builds the communicator, or NCCL can hang: {why.rstrip('.')}. Run a collective on "
            "the group first."
        )


def _submit(communicator: Communicator, plan: Plan) -> Call:
    call = Call(communicator, plan, _connecting)
    _unsynchronized.add(call)
    streams().submit(call)
    return call


def create(options: _DistributedBackendOptions, _: Any) -> Backend:
    for destroyed in _backends.keys() - _world.pg_names.values():
        del _backends[destroyed]
    _backends[options.group_id] = backend = Backend(options)
    return backend


def of(group: dist.ProcessGroup) -> Backend | None:
    """The group's backend for sim tensors, if that is simccl."""
    found = group._get_backend(_SIM)
    if not isinstance(found, Backend):
        return None
    found.is_bound = group.bound_device_id is not None
    return found
