"""Trains on a field that no rank holds whole: each reads its own slab of a memory-mapped file.

    torchrun --standalone --nproc-per-node 2 examples/sharded_from_file.py field.npy

The file holds one array of shape (channels, height, width), and is written first if it is missing.
The losses are the same for any number of ranks.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import modestack as ms


def write_waves(path, height, width):
    """One row at a time, so that the writer does not hold the whole either."""
    field = np.lib.format.open_memmap(path, "w+", np.float32, (2, height, width))
    angles = np.linspace(0, 8 * np.pi, width)
    for row in range(height):
        field[:, row] = np.sin(angles + row / 7), np.cos(angles - row / 5)
    field.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--size", type=int, default=255, help="height and width of a new file")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    ms.set_default_device("auto")
    device = ms.get_default_device()
    dist.init_process_group(dist.get_default_backend_for_device(device))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    if dist.get_rank() == 0 and not options.path.exists():
        write_waves(options.path, options.size, options.size)
    dist.barrier()

    on_disk = np.load(options.path, mmap_mode="r")
    with ms.distributed.on_mesh(mesh):
        slab = on_disk[ms.distributed.local_slices(on_disk.shape, dim=1)]
        field = ms.distributed.from_local(torch.tensor(slab), dim=1)  # Only now is it read.
    print(f"rank {dist.get_rank()} read {slab.nbytes} of {on_disk.nbytes} bytes", flush=True)

    torch.manual_seed(0)
    channels = len(on_disk)
    model = nn.Sequential(
        nn.Conv2d(channels, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, channels, 3, padding=1)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(options.steps):
        with ms.distributed.on_mesh(mesh, strict="all"):  # It raises if a rank would get the whole.
            loss = F.mse_loss(model(field), field)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.5f}", flush=True)

    dist.destroy_process_group()
    time.sleep(0.2)  # gloo aborts an exit that overtakes its threads


if __name__ == "__main__":
    main()
