"""The device that a benchmark runs on, from `--device`, and ranks on it."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import modestack as ms

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "sim": "simccl"}


def arguments():
    """A parser to which a benchmark may add options of its own."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=BACKENDS, default="cpu")
    return parser


def chosen_device():
    device = arguments().parse_known_args()[0].device
    if device == "sim":
        ms.testing.enable_sim()
    return device


def synchronize(device):
    """Waits for queued work, without which a timing would count only its launch."""
    if device != "cpu":
        torch.accelerator.synchronize()


def on_ranks(ranks, run):
    """Calls `run(mesh)` in processes of one thread each. They share GPUs if there are too few."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, run, Path(folder, "ranks").as_uri()), ranks)


def _rank(rank, ranks, run, rendezvous):
    torch.set_num_threads(1)
    device = chosen_device()
    if device != "cpu":
        count = torch.accelerator.device_count()
        torch.accelerator.set_device_index(rank % count)
        if count < ranks:  # NCCL shares a GPU only between ranks that seem to be on other hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(BACKENDS[device], rendezvous, rank=rank, world_size=ranks)
    run(init_device_mesh(device, (ranks,)))
    dist.destroy_process_group()
    time.sleep(0.2)  # gloo aborts an exit that overtakes its threads.
