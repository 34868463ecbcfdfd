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


def doubled(value, depth):
    for _ in range(depth):
        value = [value, value]
    return value


def main():
    torch.set_num_threads(1)
    x, y = torch.ones(4), torch.ones(4)
    cached = ms.cache_by_layout(lambda a, b: None)
    names = {"x": x, "y": y, "fingerprint": ms.fingerprint, "cached": cached}
    for depth in (4, 40, 400):
        names[f"a{depth}"], names[f"b{depth}"] = doubled(x, depth), doubled(x, depth)

    def seconds(statement, number):
        return (
            timeit.timeit(statement, globals=names, number=number, timer=time.thread_time) / number
        )

    rows = [
        ("`fingerprint(x, y)`", "fingerprint(x, y)", nullcontext()),
        ("A hit of `cache_by_layout`", "cached(x, y)", nullcontext()),
        ("`fingerprint(x, y)`, default device", "fingerprint(x, y)", ms.device("cpu")),
        ("The same, a mode with `cache_key`", "fingerprint(x, y)", StatedScale()),
        ("The same, a mode without", "fingerprint(x, y)", Scale()),
    ]
    for depth in (4, 40, 400):
        statement = f"fingerprint(a{depth}) == fingerprint(b{depth})"
        rows.append(
            (f"Making and comparing two of `a = [a, a]`, {depth} deep", statement, nullcontext())
        )
    print("| Work | Times `x + x` |\n|---|---|")
    for name, statement, scope in rows:
        ratios, number = [], 1 if "deep" in name else 200
        for _ in range(PAIRS):
            with scope:
                ours = seconds(statement, number)
            ratios.append(ours / seconds("x + x", 200))
        print(f"| {name} | {statistics.median(ratios):.1f} |")


if __name__ == "__main__":
    main()
