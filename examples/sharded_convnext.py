"""Trains an ordinary ConvNeXt on images whose width is divided among the ranks.

    torchrun --standalone --nproc-per-node 2 examples/sharded_convnext.py --size 512

The losses are the same for any number of ranks, and each rank holds only its slice of the
activations. The lines that know about sharding are `on_mesh` and `shard`.
"""

import argparse
import resource
import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import modestack as ms

CLASSES = 4


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, width, drop):
        super().__init__()
        self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.scale = nn.Parameter(torch.full((width,), 0.1))
        self.drop = drop

    def forward(self, x):
        y = (self.scale * self.mlp(self.mix(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        if self.training:
            # Stochastic depth. Under on_mesh every rank drops the same images.
            y = y * (torch.rand(len(y), 1, 1, 1) >= self.drop) / (1 - self.drop)
        return x + y


class ConvNeXt(nn.Module):
    def __init__(self, widths=(24, 48, 96, 192), depths=(1, 1, 3, 1), drop=0.2):
        super().__init__()
        drops = iter(torch.linspace(0, drop, sum(depths)).tolist())
        layers = [nn.Conv2d(3, widths[0], 4, stride=4), ChannelNorm(widths[0])]
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            if stage:
                before = widths[stage - 1]
                layers += [ChannelNorm(before), nn.Conv2d(before, width, 2, stride=2)]
            layers += [Block(width, next(drops)) for _ in range(depth)]
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.LayerNorm(widths[-1]), nn.Linear(widths[-1], CLASSES))

    def forward(self, x):
        return self.head(self.features(x).mean((-2, -1)))


def noisy_tints(count, size, generator):
    """Noise with a tint that gives away the class. Every rank makes the same batch."""
    labels = torch.randint(CLASSES, (count,), generator=generator, device="cpu")
    images = torch.randn(count, 3, size, size, generator=generator, device="cpu")
    return images + torch.eye(CLASSES, 3, device="cpu")[labels, :, None, None], labels


def clock():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def peak_megabytes():
    if torch.accelerator.is_available():
        return torch.accelerator.max_memory_allocated() / 2**20
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident / 2 ** (20 if sys.platform == "darwin" else 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=256, help="height and width of an image")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    ms.set_default_device("auto")
    device = ms.get_default_device()
    dist.init_process_group(dist.get_default_backend_for_device(device))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    torch.manual_seed(0)
    model = ConvNeXt()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    data = torch.Generator("cpu").manual_seed(1)
    at_start, forward, backward = peak_megabytes(), [], []
    for step in range(options.steps):
        images, labels = noisy_tints(options.batch, options.size, data)
        started = clock()
        with ms.distributed.on_mesh(mesh, strict=True):
            logits = model(ms.distributed.shard(images, dim=-1))
            loss = F.cross_entropy(logits, labels.to(device))
        turned = clock()
        loss.backward()
        forward.append(turned - started)
        backward.append(clock() - turned)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.5f}", flush=True)

    for rank in range(dist.get_world_size()):
        dist.barrier()
        if rank == dist.get_rank():
            print(
                f"rank {rank}: forward {statistics.median(forward) * 1e3:.0f} ms, "
                f"backward {statistics.median(backward) * 1e3:.0f} ms, "
                f"peak memory {peak_megabytes():.0f} MB ({at_start:.0f} MB before training)",
                flush=True,
            )
    dist.destroy_process_group()
    time.sleep(0.2)  # gloo aborts an exit that overtakes its threads


if __name__ == "__main__":
    main()
