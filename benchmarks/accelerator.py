"""What a default device and idle modes cost on `--device`, against naming the device by hand."""

import time
from contextlib import ExitStack

import torch
from torch import nn

import modestack as ms
from benchmarks.dispatch import paired
from benchmarks.ranks import chosen_device, synchronize


class Idle(ms.Mode):
    @ms.handles(torch.sin)
    def sin(self, call):
        return call.proceed()


def training_step(device, width, batch):
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, device=device)
    optimizer = torch.optim.AdamW(layer.parameters())

    def step(**where):
        optimizer.zero_grad()
        layer(torch.randn(batch, 32, width, **where)).square().mean().backward()
        optimizer.step()

    return step


def timed(work, number, device, set_default=None, modes=0):
    where = {} if set_default else {"device": torch.device(device)}

    def seconds():
        with ExitStack() as stack:
            if set_default:
                set_default(device)
                stack.callback(set_default, None)
            for _ in range(modes):
                stack.enter_context(Idle())
            work(**where)
            synchronize(device)
            start = time.perf_counter()
            for _ in range(number):
                work(**where)
            synchronize(device)
            return (time.perf_counter() - start) / number

    return seconds


def main():
    torch.set_num_threads(1)
    device = chosen_device()
    x = torch.ones(4, device=device)
    rows = [
        ("`x + x`", lambda **_: x + x, 200),
        ("`torch.empty(4)`", lambda **where: torch.empty(4, **where), 200),
        ("Training step, width 64, batch 2", training_step(device, 64, 2), 3),
    ]
    if device == "cuda":  # It would take minutes on a cpu.
        rows.append(("Training step, width 2048, batch 64", training_step(device, 2048, 64), 3))
    settings = [
        (torch.set_default_device, 0),
        (ms.set_default_device, 0),
        (ms.set_default_device, 8),
    ]
    print(f"| On {device} | No default, µs | torch's default | Ours | Ours and 8 idle modes |")
    print("|---|---|---|---|---|")
    for name, work, number in rows:
        bare = timed(work, number, device)
        found = [paired(timed(work, number, device, *setting), bare, 21) for setting in settings]
        ratios = " | ".join(f"{ratio:.2f}" for ratio, _, _ in found)
        print(f"| {name} | {found[0][2] * 1e6:,.1f} | {ratios} |")


if __name__ == "__main__":
    main()
