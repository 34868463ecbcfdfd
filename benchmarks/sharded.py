"""Three convolutions with ReLU, forward and backward, on two ranks of one thread each."""

import math
import random
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import modestack as ms
from benchmarks.ranks import on_ranks, synchronize
from benchmarks.traffic import Traffic

LARGE, SMALL = (2, 32, 256, 256), (2, 32, 16, 32)
PAIRS = 21

# The model's assumptions: an image, and a link.
SIDE, LATENCY, BANDWIDTH = 4096, 10e-6, 10e9


class Steps:
    """The same step in one process, on half the width with no messages, and sharded."""

    def __init__(self, mesh, shape):
        torch.manual_seed(0)
        self.mesh = mesh
        self.model = nn.Sequential(
            *(layer for _ in range(3) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()))
        ).to(mesh.device_type)
        self.x = torch.randn(shape, device=mesh.device_type)
        with ms.distributed.on_mesh(mesh):
            self.shard = ms.distributed.shard(self.x, -1)
        self.half = self.shard.to_local()

    def one_process(self):
        self.model(self.x).sum().backward()

    def limit(self):
        self.model(self.half).sum().backward()

    def messages(self):
        """The limit, and messages of the same sizes and order: what the backend adds to it."""

        def swap(like):
            edge, peer = like.new_empty(like.shape[:-1]), 1 - dist.get_rank()
            ops = [dist.P2POp(dist.irecv, edge.clone(), peer), dist.P2POp(dist.isend, edge, peer)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()

        x = self.half
        for layer in self.model:
            if isinstance(layer, nn.Conv2d):
                swap(x)
                if x.requires_grad:
                    x.register_hook(swap)
            x = layer(x)
        loss = x.sum()
        dist.all_reduce(loss.detach())
        loss.backward()
        dist.all_reduce(torch.cat([p.grad.flatten() for p in self.model.parameters()]))

    def sharded(self):
        with ms.distributed.on_mesh(self.mesh, strict=True):
            loss = self.model(self.shard).sum()
        loss.backward()

    def times(self):
        """For each step, the slower rank's seconds in each round. A round is in a random order."""
        steps = [self.one_process, self.limit, self.messages, self.sharded]
        seconds = torch.zeros(len(steps), 2 + PAIRS, dtype=torch.float64)
        rng = random.Random(0)
        for turn in range(2 + PAIRS):
            for i in rng.sample(range(len(steps)), len(steps)):
                self.model.zero_grad()
                dist.barrier()
                if steps[i] != self.one_process or dist.get_rank() == 0:
                    started = time.perf_counter()
                    steps[i]()
                    synchronize(self.mesh.device_type)
                    seconds[i, turn] = time.perf_counter() - started
        return self.largest(seconds)[:, 2:]

    def largest(self, values):
        values = values.to(self.mesh.device_type)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.cpu()

    def kept(self, step):
        """The bytes that a step saves for backward, other than parameters."""
        storages = {}

        def note(tensor):
            with torch.no_grad():
                local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            storages[local.untyped_storage().data_ptr()] = local.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            step()
        for parameter in self.model.parameters():
            storages.pop(parameter.data_ptr(), None)
        return sum(storages.values())


def median(values):
    return statistics.median(values.tolist())


def print_model(traffic, per_pixel, fixed):
    print(
        f"\nA model, not a measurement: the same layers on a 2×32×{SIDE}×{SIDE} input. It scales "
        f"the counted {traffic.messages['send']} halos of {traffic.bytes['send']:,} bytes in all "
        f"to that height and to two neighbours, and keeps the {traffic.messages['allreduce']} "
        f"reductions of {traffic.bytes['allreduce']:,} bytes. Compute is as measured above, with "
        f"two more columns a rank and {fixed * 1e3:.1f} ms a step of fixed cost. It assumes links "
        f"of {LATENCY * 1e6:.0f} µs and {BANDWIDTH / 1e9:.0f} GB/s, tree reductions and no overlap."
    )
    print("\n| Ranks | Columns a rank | Halo MB sent a rank | Messages a rank | Speed-up |")
    print("|---|---|---|---|---|")
    for ranks in (8, 32, 128, 512, 1024):
        hops = 2 * int(math.log2(ranks))
        halo = 2 * traffic.bytes["send"] * SIDE / LARGE[2]
        messages = 2 * traffic.messages["send"] + hops * traffic.messages["allreduce"]
        network = messages * LATENCY + (halo + hops * traffic.bytes["allreduce"]) / BANDWIDTH
        step = per_pixel * SIDE * (SIDE / ranks + 2) + fixed + network
        print(
            f"| {ranks:,} | {SIDE // ranks} | {halo / 1e6:.1f} | {messages} "
            f"| {per_pixel * SIDE**2 / step:.1f} |"
        )


def run(mesh):
    large, small = Steps(mesh, LARGE), Steps(mesh, SMALL)
    one, limit, messages, ours = large.times()
    small_one, small_limit, small_messages, small_ours = small.times()
    kept = large.largest(torch.tensor(large.kept(large.sharded) / large.kept(large.one_process)))
    with Traffic() as traffic:
        large.sharded()
    if dist.get_rank() == 0:
        print("| Sharded on 2 ranks | Against | Ratio |\n|---|---|---|")
        for work, against, ratio in [
            ("Time, 2×32×256×256", "half the width, no messages", median(ours / limit)),
            ("By hand, the same", "half the width, no messages", median(messages / limit)),
            ("Speed-up, 2×32×256×256", "one process", median(one / ours)),
            ("Bytes kept for backward by a rank, the same", "one process", kept),
            ("Time, 2×32×16×32", "one process", median(small_ours / small_one)),
            ("By hand, the same", "one process", median(small_messages / small_one)),
        ]:
            print(f"| {work} | {against} | {ratio:.2f} |")
        if mesh.device_type == "cpu":  # Two ranks on one GPU say nothing of its speed alone.
            per_pixel = median(one) / math.prod(LARGE[2:])
            print_model(traffic, per_pixel, fixed=median(small_ours - small_limit))


if __name__ == "__main__":
    on_ranks(2, run)
