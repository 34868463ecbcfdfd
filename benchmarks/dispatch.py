"""What modestack costs per call, as the median ratio of paired timings on one thread.

`--chart FILE` also draws the ratios.
"""

import argparse
import compileall
import random
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack, contextmanager

import torch
from torch.overrides import TorchFunctionMode

import modestack as ms

PAIRS = 101


class Elsewhere(ms.Mode):
    @ms.handles(torch.sin)
    def sin(self, call):
        return call.proceed()


class OnAdd(ms.Mode):
    @ms.handles(torch.add)
    def add(self, call):
        return call.proceed()


class Plain(TorchFunctionMode):
    """The least that a hand-written mode does: test the function and forward the call."""

    def __init__(self, func):
        self.func = func

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is self.func:
            return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def setting(set_default=None, modes=(), installed=False):
    with ExitStack() as stack:
        if installed:
            ms.install()
            stack.callback(ms.uninstall)
        if set_default:
            set_default("cpu")
            stack.callback(set_default, None)
        for mode in modes:
            stack.enter_context(mode)
        yield


def side(statement: str, number: int, **options) -> Callable[[], float]:
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    names = {"torch": torch, "ms": ms, "x": torch.ones(4), "layer": layer, "mode": Elsewhere()}
    names["tokens"] = torch.randn(2, 8, 32)
    timer = timeit.Timer(statement, timer=time.thread_time, globals=names)

    def seconds() -> float:
        with torch.no_grad(), setting(**options):
            timer.timeit(number // 10)
            return timer.timeit(number) / number

    return seconds


def paired(ours, theirs, pairs=PAIRS):
    """The median ratio, and the median of each side."""
    order, times = random.Random(0), {ours: [], theirs: []}
    for _ in range(pairs):
        for measure in order.sample([ours, theirs], 2):
            times[measure].append(measure())
    ratios = [a / b for a, b in zip(times[ours], times[theirs], strict=True)]
    return [statistics.median(values) for values in (ratios, times[ours], times[theirs])]


def import_times(pairs=7):
    """Each process gives one pair: the time until torch is imported, and until we are too."""
    compileall.compile_dir(ms.__path__[0], quiet=1)  # as installing it would
    code = (
        "import time; t = time.perf_counter; a = t(); import torch; b = t(); import modestack; "
        "print(t() - a, b - a)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(pairs)]
    ours, theirs = ([float(run[i]) for run in runs] for i in (0, 1))
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return [statistics.median(values) for values in (ratios, ours, theirs)]


def rows():
    ours, torchs = {"set_default": ms.set_default_device}, {"set_default": torch.set_default_device}

    def add(default, count=0, make=None):
        return side("x + x", 1000, modes=[make() for _ in range(count)], **default)

    def empty(default):
        return side("torch.empty(4)", 1000, **default)

    def scope(module):
        return side(f"with {module}.device('cpu'): pass", 500)

    def encoder(**options):
        return side("layer(tokens)", 30, **options)

    own = "torch's default device"
    yield "`x + x`, default device", own, paired(add(ours), add(torchs))
    yield "`torch.empty(4)`, default device", own, paired(empty(ours), empty(torchs))
    yield (
        "`x + x`, device and 8 modes that handle other functions",
        "8 plain modes",
        paired(add(ours, 8, Elsewhere), add(torchs, 8, lambda: Plain(torch.sin))),
    )
    yield (
        "The same with 64 modes",
        "ours with 1",
        paired(add(ours, 64, Elsewhere), add(ours, 1, Elsewhere)),
    )
    yield (
        "`x + x`, device and 8 modes that all handle it",
        "8 plain modes",
        paired(add(ours, 8, OnAdd), add(torchs, 8, lambda: Plain(torch.Tensor.add))),
    )
    yield "Open and close `ms.device`", "`torch.device`", paired(scope("ms"), scope("torch"))
    for statement in ("with mode:", "with ms.use(mode):"):
        opened = side(f"{statement} pass", 500)
        yield f"`{statement}`", "a bare `x + x`", paired(opened, add({}))
    yield (
        "`TransformerEncoderLayer` in eval, default device, installed",
        "no default",
        paired(encoder(installed=True, **ours), encoder()),
    )
    yield "The same under torch's default", "no default", paired(encoder(**torchs), encoder())
    yield "`import modestack`", "`import torch`", import_times()


def draw(results, path):
    from matplotlib.figure import Figure

    results = results[::-1]
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    axes = figure.subplots()
    labels = [f"{work}\nagainst {against}".replace("`", "") for work, against, *_ in results]
    bars = axes.barh(labels, [row[2][0] for row in results], color="#3b6ea5", height=0.6)
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("time ÷ time of the comparison (lower is better)", fontsize=9)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", metavar="FILE")
    chart = parser.parse_args().chart
    torch.set_num_threads(1)
    print("| Work | Against | Ratio | Times, µs |\n|---|---|---|---|")
    results = []
    for row in rows():
        work, against, (ratio, ours, theirs) = row
        times = f"{ours * 1e6:,.1f} / {theirs * 1e6:,.1f}"
        print(f"| {work} | {against} | {ratio:.2f} | {times} |")
        results.append(row)
    if chart:
        draw(results, chart)


if __name__ == "__main__":
    main()
