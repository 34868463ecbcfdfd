"""`Trace`, `Patch` and `CheckFinite` on a 16-token forward of distilgpt2, on one thread.

In each round, every setting runs once, in a shuffled order. Each run makes a new mode.
"""

import contextlib
import random
import statistics
import time

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import modestack as ms
from modestack.modes import CheckFinite, Patch, Trace

NAME = "distilbert/distilgpt2"
ROUNDS, TOKENS = 41, 16
LAYER = "transformer.h.3"


class DoesNothing(TorchFunctionMode):
    """What torch charges for any mode that sees every call."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def settings_for(model):
    patches = {f"{LAYER}:add[1]": lambda result: result * 1}
    return {
        "Bare": contextlib.nullcontext,
        "A `TorchFunctionMode` that does nothing": DoesNothing,
        "`Trace()`": Trace,
        "`Trace` that keeps each layer's output": lambda: Trace(keep="transformer.h.*:add[1]"),
        "`Patch` of one layer's output": lambda: Patch(patches),
        "That `Patch`, attached to its layer": lambda: ms.attach(model, Patch(patches), LAYER),
        "`CheckFinite()`": CheckFinite,
    }


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    tokens = torch.arange(1000, 1000 + TOKENS)[None]
    settings = settings_for(model)
    seconds = {name: [] for name in settings}
    expected, shuffler = model(tokens).logits, random.Random(0)
    for _ in range(ROUNDS):
        for name in shuffler.sample(list(settings), len(settings)):
            start = time.thread_time()
            with settings[name]():
                logits = model(tokens).logits
            seconds[name].append(time.thread_time() - start)
            assert torch.equal(logits, expected)

    print("| Setting | ms | Against bare |\n|---|---|---|")
    for name, times in seconds.items():
        ratio = statistics.median(a / b for a, b in zip(times, seconds["Bare"], strict=True))
        print(f"| {name} | {statistics.median(times) * 1e3:.1f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
