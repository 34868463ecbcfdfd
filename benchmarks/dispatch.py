"""What modestack costs per call, as the median ratio of paired timings on one thread.

The extension is off in every row. `native` has the rows with it on.
"""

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
import torch.nn.functional as F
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


class OnEverything(ms.Mode):
    def fallback(self, call):
        return call.proceed()


class OnLinear(ms.Mode):
    @ms.handles(F.linear)
    def linear(self, call):
        return call.proceed(weight=call["weight"])


class PassesOn(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Plain(TorchFunctionMode):
    """The least that a hand-written mode does: test the function and forward the call."""

    def __init__(self, func):
        self.func = func

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is self.func:
            return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def setting(set_default=None, modes=(), installed=False, native=False):
    with ExitStack() as stack:
        if installed or native:
            ms.install(native=native)
            stack.callback(ms.uninstall)
        if set_default:
            set_default("cpu")
            stack.callback(set_default, None)
        for mode in modes:
            stack.enter_context(mode)
        yield


def side(statement: str | Callable[[], object], number: int, **options) -> Callable[[], float]:
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    names = {"torch": torch, "ms": ms, "x": torch.ones(4), "layer": layer, "mode": Elsewhere()}
    names |= {"F": F, "tokens": torch.randn(2, 8, 32), "w": torch.ones(4, 4)}
    timer = timeit.Timer(statement, timer=time.thread_time, globals=names)

    def seconds() -> float:
        with torch.no_grad(), setting(**options):
            timer.timeit(number // 10 or 1)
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
    for work, statement, mode in [
        ("`x + x`, one handler that proceeds", "x + x", OnAdd),
        ("`x + x`, one `fallback` that proceeds", "x + x", OnEverything),
        ('`F.linear`, `proceed(weight=call["weight"])`', "F.linear(w, w)", OnLinear),
    ]:
        sides = (side(statement, 500, modes=[make()]) for make in (mode, PassesOn))
        yield work, "a plain mode", paired(*sides)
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


def main():
    torch.set_num_threads(1)
    print("| Work | Against | Ratio | Times, µs |\n|---|---|---|---|")
    for work, against, (ratio, ours, theirs) in rows():
        print(f"| {work} | {against} | {ratio:.2f} | {ours * 1e6:,.1f} / {theirs * 1e6:,.1f} |")


if __name__ == "__main__":
    main()
