"""How the cost of the stack grows with the number of scopes, at 1, 10 and 100 times the size.

One change may touch each open scope once. So where the size is the number of open scopes, the time
of a step may grow as the size does. Elsewhere it should not grow at all.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch.overrides import _pop_mode

import modestack as ms

SCALES = (1, 10, 100)
REPEATS = 3


class Idle(ms.Mode):
    pass


def timed(work: Callable[[], object], steps: int) -> float:
    start = time.process_time()
    work()
    return (time.process_time() - start) / steps


def tasks_inside(make):
    async def hold():
        with make():
            await asyncio.sleep(0)

    async def main(size):
        await asyncio.gather(*[hold() for _ in range(size)])

    return lambda size: timed(lambda: asyncio.run(main(size)), size)


def nested(make):
    def nest(size):
        with ms.device("cpu"), Idle(), ExitStack() as scopes:
            for _ in range(size):
                scopes.enter_context(make())

    return lambda size: timed(lambda: nest(size), size)


def chain_of_tasks(size):
    async def step(remaining, finished, running):
        if not remaining:
            finished.set()
            return
        with ms.device("cpu"):
            running[:] = [asyncio.create_task(step(remaining - 1, finished, running))]

    async def main():
        finished, running = asyncio.Event(), []
        await step(size, finished, running)
        await finished.wait()

    ms.install()
    try:
        return timed(lambda: asyncio.run(main()), size)
    finally:
        ms.uninstall()


def after_popped_scopes(size):
    def changes():
        for _ in range(100):
            with ms.device("cpu"):
                pass

    for _ in range(size):
        Idle().__enter__()
        _pop_mode()
    return timed(changes, 100)


def fingerprint_of_shared_lists(size):
    value = [1]
    for _ in range(size):
        value = [value, value]
    return timed(lambda: ms.fingerprint(value), size)


ROWS = [
    ("Tasks each inside a `Mode`, not installed", "task", 10, tasks_inside(Idle)),
    (
        "Tasks each inside `ms.device`, not installed",
        "task",
        6,
        tasks_inside(lambda: ms.device("cpu")),
    ),
    ("Nested `suspend`", "scope", 3, nested(lambda: ms.suspend(Idle))),
    ("Nested `restore`", "scope", 2, nested(lambda: ms.snapshot().restore())),
    ("Tasks that each start the next inside a scope, installed", "task", 10, chain_of_tasks),
    ("Scopes that other code popped, never left", "later scope", 10, after_popped_scopes),
    ("Depth of `a = [a, a]` in a `fingerprint`", "level", 1, fingerprint_of_shared_lists),
]


def main():
    torch.set_num_threads(1)
    print("| What grows | Sizes | Step | µs a step | Last over first |\n|---|---|---|---|---|")
    for name, step, base, measure in ROWS:
        sizes = [base * scale for scale in SCALES]
        times = [min(measure(size) for _ in range(REPEATS)) for size in sizes]
        shown = " / ".join(f"{seconds * 1e6:,.0f}" for seconds in times)
        counts = " / ".join(f"{size:,}" for size in sizes)
        print(f"| {name} | {counts} | {step} | {shown} | {times[-1] / times[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
