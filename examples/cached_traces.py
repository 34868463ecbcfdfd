"""Traces a DTensor function once for each layout, and replays the trace on local tensors.

torchrun --standalone --nproc-per-node=2 examples/cached_traces.py
"""

import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.fx.experimental.proxy_tensor import make_fx

import modestack as ms


def column_sums(x: DTensor) -> torch.Tensor:
    return x.sum(dim=0).full_tensor()


@ms.cache_by_layout
def trace(x: DTensor) -> torch.fx.GraphModule:
    """Shards of rows need an all-reduce, and shards of columns an all-gather."""

    def on_local(local: torch.Tensor) -> torch.Tensor:
        return column_sums(DTensor.from_local(local, x.device_mesh, x.placements))

    return make_fx(on_local)(x.to_local())


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    for dim in (0, 1, 0, 1):
        # Shape, stride and dtype are the same every time.
        whole = torch.randn(4 * mesh.size(), 4 * mesh.size())
        x = distribute_tensor(whole, mesh, [Shard(dim)])
        misses = trace.cache_info().misses
        torch.testing.assert_close(trace(x)(x.to_local()), whole.sum(dim=0))
        if dist.get_rank() == 0:
            traced = trace.cache_info().misses > misses
            print(f"Shard({dim}):", f"traced ({trace.last_miss()})" if traced else "reused")
    if dist.get_rank() == 0:
        print(trace.cache_info())
    dist.destroy_process_group()
    time.sleep(0.2)  # gloo aborts an exit that overtakes its threads


if __name__ == "__main__":
    main()
