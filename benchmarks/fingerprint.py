"""What a fingerprint costs, in bare `x + x` on 4 floats: the median ratio of paired timings."""

import statistics
import time
import timeit
from contextlib import nullcontext

import torch

import modestack as ms

PAIRS = 101


class Scale(ms.Mode):
    def __init__(self):
        self.factor = 2.0


class StatedScale(Scale):
    def cache_key(self):
        return self.factor


def main():
    torch.set_num_threads(1)
    x, y = torch.ones(4), torch.ones(4)
    cached = ms.cache_by_layout(lambda a, b: None)
    names = {"x": x, "y": y, "fingerprint": ms.fingerprint, "cached": cached}

    def seconds(statement):
        return timeit.timeit(statement, globals=names, number=200, timer=time.thread_time)

    rows = [
        ("`fingerprint(x, y)`", "fingerprint(x, y)", nullcontext(), "10"),
        ("A hit of `cache_by_layout`", "cached(x, y)", nullcontext(), ""),
        ("`fingerprint(x, y)`, default device", "fingerprint(x, y)", ms.device("cpu"), ""),
        ("The same, a mode with `cache_key`", "fingerprint(x, y)", StatedScale(), ""),
        ("The same, a mode without", "fingerprint(x, y)", Scale(), ""),
    ]
    print("| Work | Times `x + x` | At most |\n|---|---|---|")
    for name, statement, scope, target in rows:
        ratios = []
        for _ in range(PAIRS):
            with scope:
                ours = seconds(statement)
            ratios.append(ours / seconds("x + x"))
        print(f"| {name} | {statistics.median(ratios):.1f} | {target} |")


if __name__ == "__main__":
    main()
