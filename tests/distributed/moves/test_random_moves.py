"""Seeded random programs that move elements give one process's answers."""

import random

import pytest
import torch
from torch.testing import assert_close

from helpers.moving_programs import Choices, chain, lookups, writes
from helpers.one_process import whole
from helpers.ranks import grid, randn
from modestack.distributed import on_mesh

pytestmark = pytest.mark.filterwarnings("ignore::modestack.distributed.GatherWarning")
each_program = pytest.mark.parametrize("program", [chain, lookups, writes])


def answers(program, choices, x, dims, derivatives):
    """The results, and then as many derivatives as are asked for."""
    x = choices.put(x, dims).requires_grad_(derivatives > 0)
    found = results = program(choices, x)
    for order in range(derivatives):
        loss = sum((r.sin() * randn(*r.shape, seed=9)).sum() for r in results)
        results = torch.autograd.grad(loss, x, create_graph=order + 1 < derivatives)
        found = [*found, *results]
    return found


def check(mesh, program, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        # Sizes of 2 and 4 leave one of three ranks an empty shard.
        x = randn(*rng.choices([1, 2, 4, 5, 6, 7], k=2), rng.randint(2, 6), seed=seed)
        dims = tuple(rng.randrange(3) for _ in range(mesh.ndim))
        try:
            expected = answers(program, Choices(seed), x, dims, seed % 3)
            # Indices and values that are sharded at random may be gathered when they meet.
            with on_mesh(mesh, strict=program is chain):
                actual = answers(program, Choices(seed, mesh), x, dims, seed % 3)
            assert_close([whole(tensor) for tensor in actual], expected)
        except Exception as error:
            error.add_note(f"The seed is {seed}, and the dims are {dims} of {x.shape}.")
            raise


@pytest.mark.ranks(3)
@each_program
def test_on_three_ranks(ms_mesh, program):
    check(ms_mesh, program, range(15))


@pytest.mark.ranks(4)
@pytest.mark.slow_on_sim
@each_program
def test_on_a_grid(program):
    check(grid(), program, range(100, 109))


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=300)
@each_program
def test_many_on_two_ranks(ms_mesh, program):
    check(ms_mesh, program, range(200, 260))
