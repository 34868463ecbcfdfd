"""A default device and idle modes, over bare torch with nothing installed.

Each ratio is the median over shuffled rounds, on one thread. `--chart FILE` also draws the ratios.
"""

import argparse
import random
import statistics

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import modestack as ms
from benchmarks.dispatch import Elsewhere, Plain, side

COLUMNS = ("torch alone", "modestack", "modestack, native")


def generate():
    config = GPT2Config(
        n_layer=2, n_embd=16, n_head=2, vocab_size=64, bos_token_id=None, eos_token_id=None
    )
    model, prompt = GPT2LMHeadModel(config).eval(), torch.ones(1, 4, dtype=torch.long)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 8, "pad_token_id": 0}
    return lambda: model.generate(prompt, **options)


def adam_step():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(4, 8)

    def step():
        with torch.enable_grad():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    return step


def ratios(statement, number, default, modes, rounds):
    """Over bare torch: torch's own default and plain modes, then ours without and with gates."""
    torchs = {
        "set_default": torch.set_default_device if default else None,
        "modes": [Plain(torch.sin) for _ in range(modes)],
    }
    ours = {
        "set_default": ms.set_default_device if default else None,
        "modes": [Elsewhere() for _ in range(modes)],
        "installed": True,
    }
    settings = ({}, torchs, ours, {**ours, "native": True})
    times = {side(statement, number, **options): [] for options in settings}
    order = random.Random(0)
    for _ in range(rounds):
        for measure in order.sample(list(times), len(times)):
            times[measure].append(measure())
    bare, *others = times.values()
    return [statistics.median(a / b for a, b in zip(t, bare, strict=True)) for t in others]


def rows():
    yield "`x + x`, nothing on the stack", ratios("x + x", 1000, False, 0, 51)
    yield "`x + x`, default device", ratios("x + x", 1000, True, 0, 51)
    yield "`torch.empty(4)`, default device", ratios("torch.empty(4)", 1000, True, 0, 51)
    for statement in ("x + x", "x.shape", "x[0]", "F.relu(x)"):
        yield f"`{statement}`, default and 8 modes", ratios(statement, 1000, True, 8, 51)
    yield "Tiny GPT-2, `generate`, default and 4 modes", ratios(generate(), 2, True, 4, 31)
    yield "Tiny MLP, Adam step, default and 4 modes", ratios(adam_step(), 20, True, 4, 31)


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    for column, colour in enumerate(("#b8b8b8", "#9dbbdb", "#24558c")):
        places = [row + (column - 1) * 0.28 for row in range(len(results))]
        values = [found[column] for _, found in results]
        bars = axes.barh(places, values, 0.27, color=colour, label=COLUMNS[column])
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(results)), [work.replace("`", "") for work, _ in results])
    axes.set_xscale("log")
    axes.set_xlim(left=0.8)
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("time ÷ time of bare torch (lower is better)", fontsize=9)
    axes.tick_params(labelsize=8)
    axes.legend(fontsize=8, frameon=False, loc="upper right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", metavar="FILE")
    chart = parser.parse_args().chart
    torch.set_num_threads(1)
    print(f"| Work | {' | '.join(COLUMNS)} |\n|---|---|---|---|")
    results = []
    for work, found in rows():
        print(f"| {work} | {' | '.join(f'{ratio:.2f}' for ratio in found)} |")
        results.append((work, found))
    if chart:
        draw(results, chart)


if __name__ == "__main__":
    main()
