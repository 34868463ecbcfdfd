"""`Trace`, `Patch` and `CheckFinite` on a 16-token forward of distilgpt2, on one thread.

In each round, every setting runs once, in a shuffled order. Each run makes a new mode.
"""

import contextlib
import random
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from modestack.modes import CheckFinite, Patch, Trace

NAME = "distilbert/distilgpt2"
ROUNDS, TOKENS = 41, 16
RESIDUAL = "transformer.h.3:add[1]"

SETTINGS = {
    "Bare": contextlib.nullcontext,
    "`Trace()`": Trace,
    "`Trace` that keeps each layer's output": lambda: Trace(keep="transformer.h.*:add[1]"),
    "`Patch` of one layer's output": lambda: Patch({RESIDUAL: lambda result: result * 1}),
    "`CheckFinite()`": CheckFinite,
}


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    tokens = torch.arange(1000, 1000 + TOKENS)[None]
    seconds = {name: [] for name in SETTINGS}
    expected, shuffler = model(tokens).logits, random.Random(0)
    for _ in range(ROUNDS):
        for name in shuffler.sample(list(SETTINGS), len(SETTINGS)):
            start = time.thread_time()
            with SETTINGS[name]():
                logits = model(tokens).logits
            seconds[name].append(time.thread_time() - start)
            assert torch.equal(logits, expected)

    print("| Setting | ms | Against bare |\n|---|---|---|")
    for name, times in seconds.items():
        ratio = statistics.median(a / b for a, b in zip(times, seconds["Bare"], strict=True))
        print(f"| {name} | {statistics.median(times) * 1e3:.1f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
