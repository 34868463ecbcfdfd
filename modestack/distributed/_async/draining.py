"""Waiting for collectives whose tensors nothing has used: to bound memory, and as a block ends.

A collective may need a message that this rank has yet to send, or never will. So all but
`wait_for_all` wait in a way that they can give up.
"""

import threading
import time

from modestack._torch.collectives import is_capturing, is_tracing
from modestack.distributed._async.pending import Collective, pending

LIMIT = 128  # how many may be pending before the next one waits for the oldest
PATIENCE = 3.0  # seconds for a collective, which the other ranks are surely about to join
SHORT_PATIENCE = 0.02  # for a send or a receive, which is often posted long before its match
GRACE = 1.0  # seconds for which an exception is held back
_POLLED = 2  # how many of the oldest each new collective asks about: enough to catch up

_given_up: list[Collective] = []  # each doubles the limit until it has ended


def make_room() -> None:
    """Lets go of what has ended and, at the limit, waits for the oldest."""
    if not pending.count_unwaited() or is_tracing():  # A trace must not depend on timing.
        return
    for collective in pending.oldest_unwaited(_POLLED):
        collective.poll()
    _given_up[:] = [collective for collective in _given_up if not collective.poll()]
    limit = LIMIT << len(_given_up)
    if pending.count_unwaited() < limit:
        return
    # After giving up we pass over the older half, or one receive could hold up all behind it.
    oldest = pending.oldest_unwaited(limit // 2, skip=limit // 2 if _given_up else 0)
    if any(each.device is not None and is_capturing(each.device) for each in oldest):
        return
    ends = _settle_in_background(oldest)
    is_stalled = not all(each.is_point_to_point for each in _given_up)
    for collective in oldest:
        hurried = collective.is_point_to_point or is_stalled
        if not _ends_within(collective, ends, SHORT_PATIENCE if hurried else PATIENCE):
            _given_up.append(collective)
            return
        if collective.failure is not None:
            collective.wait()


def wait_for_all(collectives: list[Collective], leaving: BaseException | None = None) -> None:
    """Raises the first failure, unless `leaving` is on its way out. The others become notes."""
    first = leaving
    for collective in collectives:
        try:
            collective.wait()
        except RuntimeError as failure:
            if first is None:
                first = failure
            else:
                first.add_note(str(failure))
    if first is not None and first is not leaving:
        raise first


def wait_briefly(collectives: list[Collective], leaving: BaseException) -> None:
    """The code that `leaving` cut short may have been about to send what the others wait for."""
    deadline = time.monotonic() + GRACE
    ends = _settle_in_background([each for each in collectives if not each.is_point_to_point])
    ended: list[Collective] = []
    left: list[Collective] = []
    for each in collectives:
        seconds = 0 if each.is_point_to_point else deadline - time.monotonic()
        (ended if _ends_within(each, ends, seconds) else left).append(each)
    wait_for_all(ended, leaving)
    for text in dict.fromkeys(map(str, left)):
        leaving.add_note(f"auto_wait() did not wait for {text}, which may still use its tensors.")


def _settle_in_background(collectives: list[Collective]) -> dict[Collective, threading.Event]:
    """Gloo's work cannot be relied on to answer a poll, and a timeout closes its connection.

    NCCL's is left out: a wait would hold up a stream for as long as the collective takes.
    """
    ends = {each: threading.Event() for each in collectives if not each.uses_streams}

    def settle() -> None:
        for collective, end in ends.items():
            collective.settle()
            end.set()

    if ends:
        threading.Thread(target=settle, daemon=True).start()
    return ends


def _ends_within(
    collective: Collective, ends: dict[Collective, threading.Event], seconds: float
) -> bool:
    if collective in ends:
        return ends[collective].wait(max(seconds, 0)) or collective.poll()
    deadline = time.monotonic() + seconds
    while not collective.poll():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.001)
    return True
