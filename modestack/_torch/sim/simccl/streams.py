"""Runs each communicator's calls in order, in the background, and finds those that cannot end.

NCCL gives a communicator one stream: a call starts when the one before it has ended, and ends when
its peers have made theirs. Here a call sends its messages as it starts, and ends when it has all
that it expects. One thread does all of this, so the state needs no lock.

A call that has waited for a while sends a probe to the processes that owe it a message. Each passes
it on to whatever holds that message up. A probe that comes back has gone round a deadlock.
"""

import atexit
import itertools
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from modestack._torch.sim.simccl.sockets import Sockets

_TICK = 0.25  # seconds between probes
_GRACE = 1.0  # seconds before the first, in which another thread may yet make the missing call


class Message(NamedTuple):
    """To or from one peer. On each channel, they pair up in the order in which they were posted."""

    peer: int
    channel: str
    signature: str  # what the two sides must agree on
    tensor: Tensor | None = None  # on the host


@dataclass
class Plan:
    name: str
    sends: list[Message] = field(default_factory=list)
    receives: list[Message] = field(default_factory=list)
    finish: list[Callable[[], object]] = field(default_factory=list)


class Communicator(NamedTuple):
    key: str
    addresses: dict[int, str]  # of its members, by their rank in the group
    names: dict[int, str]  # for errors
    rank: int
    timeout: float


class _Route(NamedTuple):
    communicator: str
    address: str
    channel: str


class Call:
    """A plan on a communicator's stream."""

    _numbers = itertools.count()

    def __init__(self, communicator: Communicator, plan: Plan, after: "Call | None") -> None:
        self.communicator, self.name, self.number = communicator, plan.name, next(self._numbers)
        self.plan: Plan | None = plan
        self.after = None if after is None or after.done.is_set() else after
        self.thread = threading.get_ident()
        self.started: float | None = None
        self.expected: dict[_Route, deque[Message]] = {}
        self.done: threading.Event = threading.Event()
        self.ended = 0.0
        self.failure: str | None = None
        self.callbacks: list[Callable[[], object]] = []
        # The caller of a first batch explains a deadlock itself, and the group stays usable.
        self.is_first_batch = False
        self.deadlock: str | None = None

    def missing(self) -> str:
        names = self.communicator.names
        peers = sorted({messages[0].peer for messages in list(self.expected.values()) if messages})
        return ", ".join(names[peer] for peer in peers) or "an earlier call"

    def __str__(self) -> str:
        return f"{self.name} on {self.communicator.names[self.communicator.rank]}"


class _Data(NamedTuple):
    communicator: str
    channel: str
    signature: str
    payload: bytearray


class _Abort(NamedTuple):
    communicator: str
    reason: str


class _Step(NamedTuple):
    address: str
    call: int
    communicator: str
    text: str


class _Probe(NamedTuple):
    communicator: str
    channel: str
    received: int  # on that channel, so that a message still on its way is not taken for missing
    from_first_batch: bool
    path: tuple[_Step, ...]


class Streams:
    """This process's streams. Get it from `streams()`."""

    def __init__(self) -> None:
        self._events: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._streams: dict[str, deque[Call]] = {}
        self._inbox: defaultdict[_Route, deque[_Data]] = defaultdict(deque)
        self._sent: Counter[_Route] = Counter()
        self._received: Counter[_Route] = Counter()
        self._aborted: dict[str, str] = {}
        self._exited: set[str] = set()
        self._awaited: list[Call] = []
        self._sockets = Sockets(lambda *message: self._events.put(partial(self._handle, *message)))
        self.address = self._sockets.address
        self._thread = threading.Thread(target=self._run, name="simccl", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    # The public methods are for the program's threads.

    def connect(self, address: str) -> None:
        self._events.put(partial(self._sockets.send, address, ()))

    def submit(self, call: Call) -> None:
        key = call.communicator.key
        self._events.put(lambda: self._streams.setdefault(key, deque()).append(call))

    def when_done(self, call: Call, callback: Callable[[], object]) -> None:
        self._events.put(
            lambda: callback() if call.done.is_set() else call.callbacks.append(callback)
        )

    def time_out(self, call: Call, seconds: float) -> None:
        reason = f"{call} timed out after {seconds:g} s, waiting for {call.missing()}."
        self._events.put(partial(self._abort, call.communicator, reason))

    @contextmanager
    def waiting_for(self, call: Call) -> Iterator[None]:
        """Says that this process makes no other call until `call` ends, unless a helper waits."""
        if threading.get_ident() not in (call.thread, threading.main_thread().ident):
            yield
            return
        self._awaited.append(call)
        try:
            yield
        finally:
            self._awaited.remove(call)

    def _stop(self) -> None:
        # Python aborts if it ends while a daemon thread is inside a torch operator.
        self._events.put(None)
        self._thread.join(5)

    def _run(self) -> None:
        ticked = time.monotonic()
        with torch.inference_mode():  # in which any tensor may be written
            while True:
                with suppress(Empty):
                    if (event := self._events.get(timeout=_TICK)) is None:
                        return
                    event()
                    del event  # or it would hold its call until the next comes
                while any(self._advance(key) for key in list(self._streams)):
                    pass
                if time.monotonic() - ticked >= _TICK:
                    ticked = time.monotonic()
                    self._look_for_hangs()

    def _handle(self, sender: str, message: object) -> None:
        if isinstance(message, _Data):
            self._inbox[_Route(message.communicator, sender, message.channel)].append(message)
        elif isinstance(message, _Abort):
            self._aborted.setdefault(*message)
        elif isinstance(message, _Probe):
            self._pass_on(sender, message)
        elif message is None:
            self._exited.add(sender)

    def _advance(self, key: str) -> bool:
        """Whether the first call of this stream has ended."""
        call = self._streams[key][0]
        try:
            if not self._step(call):
                return False
        except RuntimeError as error:
            call.failure = str(error)
            self._abort(call.communicator, call.failure)
        self._streams[key].popleft()
        if not self._streams[key]:
            del self._streams[key]
        call.plan, call.after, call.expected, call.ended = None, None, {}, time.monotonic()
        call.done.set()
        while call.callbacks:
            call.callbacks.pop()()
        return True

    def _step(self, call: Call) -> bool:
        communicator, plan = call.communicator, call.plan
        assert plan is not None
        if call.started is None and communicator.key not in self._aborted:
            if call.after is not None and not call.after.done.is_set():
                return False
            if call.after is not None and call.after.failure is not None:
                raise RuntimeError(call.after.failure)
            call.started = time.monotonic()
            for message in plan.receives:
                call.expected.setdefault(_route(call, message), deque()).append(message)
            for message in plan.sends:
                route = _route(call, message)
                self._sent[route] += 1
                data = _Data(route.communicator, route.channel, message.signature, _pack(message))
                self._sockets.send(route.address, data)
        for route, messages in list(call.expected.items()):
            while messages and self._inbox[route]:
                self._received[route] += 1
                _unpack(call, self._inbox[route].popleft(), messages.popleft())
            if not messages:
                del call.expected[route]
            elif route.address in self._exited and communicator.key not in self._aborted:
                peer = communicator.names[messages[0].peer]
                raise RuntimeError(f"{call} needs {peer}, which has exited. NCCL would hang.")
        if call.expected or call.started is None:
            if communicator.key in self._aborted:
                raise RuntimeError(self._aborted[communicator.key])
            return False
        for step in plan.finish:
            step()
        return True

    def _abort(self, communicator: Communicator, reason: str) -> None:
        """As in NCCL, a communicator on which one call has failed is lost to all its members."""
        self._aborted.setdefault(communicator.key, reason)
        for address in communicator.addresses.values():
            self._sockets.send(address, _Abort(communicator.key, reason))

    def _look_for_hangs(self) -> None:
        for call in [stream[0] for stream in self._streams.values()]:
            if call.started is None or (call.is_first_batch and call not in self._awaited):
                continue
            waited = time.monotonic() - call.started
            if waited > call.communicator.timeout and not call.is_first_batch:
                self.time_out(call, call.communicator.timeout)
            elif waited > _GRACE:
                self._probe_from(call, call.is_first_batch, ())

    def _pass_on(self, sender: str, probe: _Probe) -> None:
        if self._sent[_Route(probe.communicator, sender, probe.channel)] > probe.received:
            return
        # The message is behind the first call of that stream, or belongs to a call not yet made.
        keys = {probe.communicator} & self._streams.keys()
        for key in keys or {call.communicator.key for call in list(self._awaited)}:
            if key in self._streams:
                self._probe_from(self._streams[key][0], probe.from_first_batch, probe.path)

    def _probe_from(self, call: Call, from_first_batch: bool, path: tuple[_Step, ...]) -> None:
        while call.started is None and call.after is not None and not call.after.done.is_set():
            call = self._streams[call.after.communicator.key][0]
        visited = [(step.address, step.call) for step in path]
        if visited[:1] == [(self.address, call.number)]:
            self._report(call, path)
        elif (self.address, call.number) not in visited and (
            from_first_batch or not call.is_first_batch
        ):
            for route, messages in call.expected.items():
                text = f"{call} waits for {call.communicator.names[messages[0].peer]}"
                step = _Step(self.address, call.number, route.communicator, text)
                received = self._received[route]
                probe = _Probe(
                    step.communicator, route.channel, received, from_first_batch, (*path, step)
                )
                self._sockets.send(route.address, probe)

    def _report(self, call: Call, path: tuple[_Step, ...]) -> None:
        cycle = "; ".join(step.text for step in path)
        if call.is_first_batch:
            call.deadlock = cycle
            return
        reason = (
            f"Deadlock: {cycle}. NCCL would hang: it runs a group's calls in the order in which "
            "they were made, and so the sends and receives between two ranks, unless they are in "
            "one batch_isend_irecv. A batch pairs only with a batch."
        )
        for step in path:
            self._sockets.send(step.address, _Abort(step.communicator, reason))
        self._abort(call.communicator, reason)


streams = cache(Streams)


def _route(call: Call, message: Message) -> _Route:
    communicator = call.communicator
    return _Route(communicator.key, communicator.addresses[message.peer], message.channel)


def _pack(message: Message) -> bytearray:
    tensor = message.tensor
    if tensor is None or not tensor.numel():
        return bytearray()
    payload = bytearray(tensor.nbytes)
    torch.frombuffer(payload, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return payload


def _unpack(call: Call, data: _Data, message: Message) -> None:
    tensor = message.tensor
    ours = f"{message.signature} ({0 if tensor is None else tensor.nbytes} bytes)"
    theirs = f"{data.signature} ({len(data.payload)} bytes)"
    if ours != theirs:
        raise RuntimeError(
            f"{call} expected {ours} from {call.communicator.names[message.peer]}, but got "
            f"{theirs}. NCCL would hang or give wrong values: it pairs calls by their order alone, "
            "and ignores tags."
        )
    if tensor is not None and data.payload:
        tensor.copy_(torch.frombuffer(data.payload, dtype=tensor.dtype).view(tensor.shape))
