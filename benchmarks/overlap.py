"""How well computation overlaps an all-reduce, against waits placed by hand.

Over loopback a message takes processor time, which nothing can overlap. So rank 1 plays the
network: it joins each all-reduce after a pause as long as rank 0's computation. Rank 0 is timed.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from modestack.distributed import CommTensor, auto_wait

ROUNDS = 21
WORKLOADS = {"16 products of 384 × 384": (16, 384), "1,000 products of 64 × 64": (1000, 64)}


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


def timed(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def ratios(rank, count, size):
    work = count, torch.randn(size, size)
    pause = torch.tensor(statistics.median(timed(compute, *work) for _ in range(5)))
    dist.broadcast(pause, 0)
    order, rng, times = list(STEPS), random.Random(0), {name: [] for name in STEPS}
    for _ in range(ROUNDS):
        rng.shuffle(order)
        for name in order:
            t = torch.ones(1 << 16)
            dist.barrier()
            if rank == 0:
                times[name].append(timed(STEPS[name], t, *work))
            else:
                time.sleep(pause.item())
                dist.all_reduce(t)
    return [
        statistics.median(a / b for a, b in zip(times[name], times["By hand"], strict=True))
        for name in list(STEPS)[1:]
        if rank == 0
    ]


def run(rank, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    rows = {name: ratios(rank, *workload) for name, workload in WORKLOADS.items()}
    if rank == 0:
        print("| Time over that of hand-placed waits |", " | ".join(list(STEPS)[1:]), "|")
        print("|---|---|---|---|")
        for name, row in rows.items():
            print(f"| {name} |", " | ".join(f"{ratio:.2f}" for ratio in row), "|")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (Path(folder, "ranks").as_uri(),), nprocs=2)
