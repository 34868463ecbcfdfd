"""A plain training script: it does not import modestack, and never moves its model.

    modestack run --device auto examples/train_anywhere.py
    torchrun --nproc-per-node 2 -m modestack run --device auto examples/train_anywhere.py

With `--checkpoint FILE`, it saves after each epoch and resumes from there when run again.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, random_split


class Rings(Dataset[tuple[torch.Tensor, int]]):
    """Noisy points on three rings. Each is made when it is asked for, as if read from disk."""

    def __len__(self) -> int:
        return 320

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        ring = index % 3
        point = torch.randn(2, generator=torch.Generator().manual_seed(index))
        return F.normalize(point, dim=0) * (ring + 1) + 0.05 * point, ring


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--checkpoint", type=Path)
    options = parser.parse_args()

    device = torch.get_default_device()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group(dist.get_default_backend_for_device(device))

    torch.manual_seed(0)
    training, held_out = random_split(Rings(), [0.8, 0.2])
    sampler = DistributedSampler[int](training, ranks, rank, shuffle=True)
    loader = DataLoader(training, batch_size=32 // ranks, sampler=sampler, num_workers=1)

    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    done = 0
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epochs"]
    replica = DistributedDataParallel(model) if ranks > 1 else model

    for epoch in range(done + 1, options.epochs + 1):
        sampler.set_epoch(epoch)
        for points, rings in loader:  # workers build cpu batches
            optimizer.zero_grad()
            F.cross_entropy(replica(points.to(device)), rings.to(device)).backward()
            optimizer.step()

        if rank == 0:
            points, rings = next(iter(DataLoader(held_out, batch_size=len(held_out))))
            with torch.no_grad():
                loss = F.cross_entropy(model(points), rings)
            print(f"epoch {epoch} on {loss.device}: held-out loss {loss.item():.4f}")
            if options.checkpoint:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "epochs": epoch}, options.checkpoint)

    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
