"""Sharded steps, forward and backward, on two ranks of one thread each.

`python -m benchmarks.sharded --only norms --cpu-time` prints a part of the table, and counts only
the time for which a rank computes, which is steadier on a busy machine.
"""

import functools
import math
import random
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import modestack as ms
from benchmarks.ranks import arguments, on_ranks, synchronize
from benchmarks.traffic import Traffic

LARGE, SMALL, VOLUME = (2, 32, 256, 256), (2, 32, 32, 16), (2, 8, 48, 48, 48)
LIMIT = "half the height, no messages"

# The model's assumptions: an image, and a link.
SIDE, LATENCY, BANDWIDTH = 4096, 10e-6, 10e9


def convolutions(shape, *norm):
    """Four of them, each followed by `norm`, if there is one, and ReLU."""
    kind = nn.Conv2d if len(shape) == 4 else nn.Conv3d
    makers = [lambda width: kind(width, width, 3, padding=1), *norm, lambda width: nn.ReLU()]
    return nn.Sequential(*(make(shape[1]) for _ in range(4) for make in makers))


class CausalAttention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


class Steps:
    """The same step in one process, on half of dim 2 with no messages, and sharded along it."""

    def __init__(self, mesh, clock, rounds, model, shape):
        self.rounds = rounds
        self.mesh, self.clock, self.model = mesh, clock, model.to(mesh.device_type)
        self.x = torch.randn(shape, device=mesh.device_type)
        with ms.distributed.on_mesh(mesh):
            self.shard = ms.distributed.shard(self.x, 2)
        self.half = self.shard.to_local()
        if not list(model.parameters()):
            for x in (self.x, self.shard):
                x.requires_grad_()

    def one_process(self):
        self.model(self.x).sum().backward()

    def limit(self):
        self.model(self.half).sum().backward()

    def messages(self):
        """The limit, and messages of the same sizes and order: what the backend adds to it."""

        def swap(like):
            edge, peer = like.new_empty(like[:, :, 0].shape), 1 - dist.get_rank()
            ops = [dist.P2POp(dist.irecv, edge.clone(), peer), dist.P2POp(dist.isend, edge, peer)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()

        def share_statistics(like):
            dist.all_reduce(like.new_zeros(2, like.shape[1]))

        x = self.half
        for layer in self.model:
            if not isinstance(layer, nn.ReLU):
                send = swap if isinstance(layer, nn.Conv2d | nn.Conv3d) else share_statistics
                send(x)
                if x.requires_grad:
                    x.register_hook(send)
            x = layer(x)
        loss = x.sum()
        dist.all_reduce(loss.detach())
        loss.backward()
        dist.all_reduce(torch.cat([p.grad.flatten() for p in self.model.parameters()]))

    def sharded(self):
        with ms.distributed.on_mesh(self.mesh, strict="all"):
            loss = self.model(self.shard).sum()
        loss.backward()

    def times(self, *steps):
        """For each step, the slower rank's seconds in each round. A round is in a random order."""
        seconds = torch.zeros(len(steps), 2 + self.rounds, dtype=torch.float64)
        rng = random.Random(0)
        for turn in range(2 + self.rounds):
            for i in rng.sample(range(len(steps)), len(steps)):
                self.model.zero_grad()
                self.x.grad = self.shard.grad = None
                dist.barrier()
                if steps[i] != self.one_process or dist.get_rank() == 0:
                    started = self.clock()
                    steps[i]()
                    synchronize(self.mesh.device_type)
                    seconds[i, turn] = self.clock() - started
        return self.largest(seconds)[:, 2:]

    def show_over_limit(self, title):
        limit, messages, ours = self.times(self.limit, self.messages, self.sharded)
        show(title, LIMIT, median(ours / limit), median(messages / limit))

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
        f"to that width and to two neighbours, and keeps the {traffic.messages['allreduce']} "
        f"reductions of {traffic.bytes['allreduce']:,} bytes. Compute is as measured above, with "
        f"two more rows a rank and {fixed * 1e3:.1f} ms a step of fixed cost. It assumes links "
        f"of {LATENCY * 1e6:.0f} µs and {BANDWIDTH / 1e9:.0f} GB/s, tree reductions and no overlap."
    )
    print("\n| Ranks | Rows a rank | Halo MB sent a rank | Messages a rank | Speed-up |")
    print("|---|---|---|---|---|")
    for ranks in (8, 32, 128, 512, 1024):
        hops = 2 * int(math.log2(ranks))
        halo = 2 * traffic.bytes["send"] * SIDE / LARGE[3]
        messages = 2 * traffic.messages["send"] + hops * traffic.messages["allreduce"]
        network = messages * LATENCY + (halo + hops * traffic.bytes["allreduce"]) / BANDWIDTH
        step = per_pixel * SIDE * (SIDE / ranks + 2) + fixed + network
        print(
            f"| {ranks:,} | {SIDE // ranks} | {halo / 1e6:.1f} | {messages} "
            f"| {per_pixel * SIDE**2 / step:.1f} |"
        )


def show(work, against, ratio, by_hand=None):
    if dist.get_rank() == 0:
        by_hand = "" if by_hand is None else f"{by_hand:.2f} "
        print(f"| {work} | {against} | {ratio:.2f} | {by_hand}|", flush=True)


def large_images(steps):
    """Returns a step's traffic, and one process's seconds for each pixel."""
    work = steps(convolutions(LARGE), LARGE)
    one, limit, messages, ours = work.times(
        work.one_process, work.limit, work.messages, work.sharded
    )
    kept = work.largest(torch.tensor(work.kept(work.sharded) / work.kept(work.one_process)))
    show("Speed-up of four convolutions, 2×32×256×256", "one process", median(one / ours))
    show("Bytes that a rank keeps for their backward", "one process", kept)
    show("Four convolutions, 2×32×256×256", LIMIT, median(ours / limit), median(messages / limit))
    with Traffic() as traffic:
        work.sharded()
    return traffic, median(one) / math.prod(LARGE[2:])


def volumes(steps):
    steps(convolutions(VOLUME), VOLUME).show_over_limit("The same in 3D, 2×8×48×48×48")


def norms(steps):
    for name, norm in [("Batch", nn.BatchNorm2d), ("Group", functools.partial(nn.GroupNorm, 8))]:
        work = steps(convolutions(LARGE, norm), LARGE)
        work.show_over_limit(f"The 2D stack with a {name}Norm after each convolution")


def attention(steps):
    for heads in (4, 1):
        work = steps(CausalAttention(), (1, heads, 4096, 32))
        one, ours = work.times(work.one_process, work.sharded)
        title = f"Causal attention, 1×{heads}×4096×32"
        show(title, "half of one process's time", median(2 * ours / one))


def small_images(steps):
    """Returns the seconds that a sharded step costs at any size."""
    work = steps(convolutions(SMALL), SMALL)
    work.rounds *= 7
    one, limit, messages, ours = work.times(
        work.one_process, work.limit, work.messages, work.sharded
    )
    show("Four convolutions, 2×32×32×16", "by hand", median(ours / messages))
    show("The same", "one process", median(ours / one), median(messages / one))
    return median(ours - limit)


def additions(steps):
    """A sharded `x + x` sends nothing, so all of its cost is Python's."""
    work = steps(nn.Identity(), (2, 2, 2))

    def add():
        for _ in range(1000):
            work.shard + work.shard

    def add_on_mesh():
        with ms.distributed.on_mesh(work.mesh):
            add()

    for learns, words in [(False, "without"), (True, "with")]:
        work.shard.requires_grad_(learns)
        bare, ours = work.times(add, add_on_mesh)
        show(f"`x + x`, {words} a gradient", "DTensor outside the block", median(ours / bare))


PARTS = {
    part.__name__: part
    for part in (large_images, volumes, norms, attention, small_images, additions)
}


def run(options, mesh):
    torch.manual_seed(0)
    clock = time.thread_time if options.cpu_time else time.perf_counter
    steps = functools.partial(Steps, mesh, clock, options.rounds)
    if dist.get_rank() == 0:
        print("| Sharded on 2 ranks | Against | Ratio | By hand |\n|---|---|---|---|")
    results = {name: PARTS[name](steps) for name in options.only or PARTS}
    # Two ranks on one GPU say nothing of its speed alone.
    if dist.get_rank() == 0 and mesh.device_type == "cpu" and not options.only:
        print_model(*results["large_images"], fixed=results["small_images"])


if __name__ == "__main__":
    parser = arguments()
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true")
    on_ranks(2, functools.partial(run, parser.parse_args()))
