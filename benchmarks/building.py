"""The time and memory to build a model of a billion parameters: plainly, and under two modes."""

import contextlib
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

from modestack.modes import MetaInit, SkipInit

WAYS = {"Plainly": contextlib.nullcontext, "`SkipInit`": SkipInit, "`MetaInit`": MetaInit}


def build(width, layers):
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 16, 4 * width) for _ in range(layers)))


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(way):
    torch.set_num_threads(1)
    with WAYS[way]():
        build(16, 1)  # what is done once in a process is not part of building
    before, start = peak_bytes(), time.process_time()
    with WAYS[way]():
        model = build(2048, 20)
    seconds, resident = time.process_time() - start, peak_bytes() - before
    parameters = list(model.parameters())
    allocated = sum(p.nbytes for p in parameters if not p.is_meta)
    return seconds, allocated, resident, sum(p.numel() for p in parameters)


def main():
    # A process for each, because a process's peak of memory never goes down.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        results = dict(zip(WAYS, pool.map(measure, WAYS), strict=True))
    plain, *_, count = results["Plainly"]
    print(f"| {count / 1e9:.2f} billion parameters | CPU seconds | Against plain |", end="")
    print(" Allocated, MB | Peak resident, MB |\n|---|---|---|---|---|")
    for way, (seconds, allocated, resident, _) in results.items():
        memory = f"{allocated / 1e6:,.0f} | {resident / 1e6:,.0f}"
        print(f"| {way} | {seconds:.3f} | {seconds / plain:.4f} | {memory} |")


if __name__ == "__main__":
    main()
