"""What `auto_wait` and `CommTensor` cost, against waits placed by hand.

Between two ranks of one machine a message takes processor time, which nothing can overlap. So
rank 1 plays the network: it joins each all-reduce after a pause as long as rank 0's computation.
Rank 0 is timed.
"""

import random
import statistics
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist

from benchmarks.ranks import on_ranks, synchronize
from modestack.distributed import CommTensor, auto_wait

ROUNDS = 21
MESSAGES = 1000


def compute(count, matrix):
    for _ in range(count):
        matrix @ matrix


def blocking(t, *work):
    dist.all_reduce(t)
    compute(*work)
    return t * 2


def by_hand(t, *work):
    handle = dist.all_reduce(t, async_op=True)
    compute(*work)
    handle.wait()
    return t * 2


def unaided(t, *work):
    dist.all_reduce(t, async_op=True)
    compute(*work)
    return t * 2


def in_block(t, *work):
    with auto_wait():
        return unaided(t, *work)


def wrapped(t, *work):
    return unaided(CommTensor(t), *work)


STEPS = {
    "By hand": by_hand,
    "No overlap": blocking,
    "`auto_wait`": in_block,
    "`CommTensor`": wrapped,
}
WAYS = {
    "By hand": (nullcontext, lambda t: t),
    "`auto_wait`": (auto_wait, lambda t: t),
    "`CommTensor`": (nullcontext, CommTensor),
}


def timed(device, function, *args):
    synchronize(device)
    start = time.perf_counter()
    function(*args)
    synchronize(device)
    return time.perf_counter() - start


def meet(device):
    dist.all_reduce(torch.zeros(1, device=device))
    synchronize(device)


def rounds(names, count, run):
    """The times of `run(name)` for each name, taken in a shuffled order that the ranks agree on."""
    order, rng, times = list(names), random.Random(0), {name: [] for name in names}
    for _ in range(count):
        rng.shuffle(order)
        for name in order:
            times[name].append(run(name))
    return times


def over_by_hand(times, name):
    return statistics.median(a / b for a, b in zip(times[name], times["By hand"], strict=True))


def overlap(device, count, size):
    work = count, torch.randn(size, size, device=device)
    pause = statistics.median(timed(device, compute, *work) for _ in range(5))
    dist.broadcast(pause := torch.tensor(pause, device=device), 0)
    seconds = pause.item()

    def run(name):
        t = torch.ones(1 << 16, device=device)
        meet(device)
        if dist.get_rank() == 0:
            return timed(device, STEPS[name], t, *work)
        time.sleep(seconds)
        return timed(device, dist.all_reduce, t)

    times = rounds(STEPS, ROUNDS, run)
    return [over_by_hand(times, name) for name in list(STEPS)[1:]]


def exchange(device, block, wrap):
    """Each rank posts every send and receive before it waits for any."""
    peer = 1 - dist.get_rank()
    # On gloo both receive first, so that none can end until the last is posted. NCCL runs a pair's
    # calls in order, so there one rank must send first.
    order = (dist.isend, dist.irecv) if device != "cpu" and peer else (dist.irecv, dist.isend)
    tensors = torch.zeros(2, MESSAGES, 4, device=device)
    with block():
        works = [op(wrap(t), peer) for op, row in zip(order, tensors, strict=True) for t in row]
        for work in works:
            work.wait()


def many_messages(device):
    def run(name):
        meet(device)
        return timed(device, exchange, device, *WAYS[name])

    run("By hand")  # NCCL connects a pair on its first message.
    return rounds(WAYS, 5, run)


def run(mesh):
    device = mesh.device_type
    large = 4096 if device == "cuda" else 384
    rows = {
        f"{count:,} products of {size} × {size}": overlap(device, count, size)
        for count, size in [(16, large), (1000, 64)]
    }
    times = many_messages(device)
    if dist.get_rank() == 0:
        print("| Time over that of hand-placed waits |", " | ".join(list(STEPS)[1:]), "|")
        print("|---|---|---|---|")
        for name, row in rows.items():
            print(f"| {name} |", " | ".join(f"{ratio:.2f}" for ratio in row), "|")
        print(f"\n| {MESSAGES:,} pending sends and receives | Seconds | Over hand-placed waits |")
        print("|---|---|---|")
        for name, seconds in times.items():
            print(
                f"| {name} | {statistics.median(seconds):.2f} | {over_by_hand(times, name):.1f} |"
            )


if __name__ == "__main__":
    on_ranks(2, run)
