"""Token-by-token decoding with distilgpt2: the median ratio of paired timings, on one thread.

In each round, every setting generates the same few tokens, in a shuffled order.
"""

import contextlib
import random
import statistics
import time

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import modestack as ms

NAME = "distilbert/distilgpt2"
ROUNDS, TOKENS = 25, 4
# One for each mode. The model calls the first two.
HANDLED = (torch.addmm, torch.tanh, torch.cumprod, torch.tril)


def plain_mode(function):
    class Plain(TorchFunctionMode):
        handled = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is function:
                self.handled += 1
            return func(*args, **(kwargs or {}))

    return Plain()


def our_mode(function):
    class Ours(ms.Mode):
        handled = 0

        @ms.handles(function)
        def count(self, call):
            self.handled += 1
            return call.proceed()

    return Ours()


@contextlib.contextmanager
def setting(set_default_device, modes):
    with contextlib.ExitStack() as stack:
        if set_default_device is not None:
            set_default_device("cpu")
            stack.callback(set_default_device, None)
        for mode in modes:
            stack.enter_context(mode)
        yield


@torch.inference_mode()
def main():
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    prompt = AutoTokenizer.from_pretrained(NAME)("Once", return_tensors="pt")
    plain, ours = list(map(plain_mode, HANDLED)), list(map(our_mode, HANDLED))
    settings = {
        "Bare": (None, []),
        "torch's default device": (torch.set_default_device, []),
        "Our default device": (ms.set_default_device, []),
        "torch's default device, 4 plain modes": (torch.set_default_device, plain),
        "Our default device, 4 `Mode`s": (ms.set_default_device, ours),
    }
    seconds = {name: [] for name in settings}
    options = {"max_new_tokens": TOKENS, "pad_token_id": model.config.eos_token_id}
    expected, shuffler = model.generate(**prompt, **options), random.Random(0)
    for _ in range(ROUNDS):
        for name in shuffler.sample(list(settings), len(settings)):
            with setting(*settings[name]):
                start = time.thread_time()
                tokens = model.generate(**prompt, **options)
                seconds[name].append((time.thread_time() - start) / TOKENS)
            assert torch.equal(tokens, expected)
    assert [mode.handled for mode in ours] == [mode.handled for mode in plain]
    assert [mode.handled > 0 for mode in ours] == [True, True, False, False]

    print("| Setting | ms a token | Against bare |\n|---|---|---|")
    for name, times in seconds.items():
        ratio = statistics.median(a / b for a, b in zip(times, seconds["Bare"], strict=True))
        print(f"| {name} | {statistics.median(times) * 1e3:.1f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
