"""Under on_mesh, each op in torch's OpInfo catalogue is right or raises, evenly sharded or not."""

import random
import re
from collections import Counter
from pathlib import Path

import pytest

from helpers.opinfo_sweep import catalogue, sweep
from helpers.ranks import DEVICE
from modestack.distributed._fallback.tested_ops import TESTED

# They address memory directly, or read a tensor argument's values in C++.
MAY_RAISE = ("as_strided", "tensor_split")

# Each of these is wrong, in some release, if DTensor's rule is followed as it stands.
TREACHEROUS = [
    *("amax", "cumsum", "index_put", "linalg.vector_norm", "max.reduction_with_dim", "mean"),
    *("argmax", "scatter_add", "select", "squeeze", "unflatten", "view"),
]


def check(mesh, names, cases, twice=False):
    outcomes = {name: sweep(mesh, name, cases, twice=twice) for name in names}
    faults = [
        f"{name}: {outcome}"
        for name, found in outcomes.items()
        for outcome in found
        if outcome != "right" and not (outcome.startswith("raises") and name.startswith(MAY_RAISE))
    ]
    assert not faults, "\n".join(faults)
    assert sum(outcomes.values(), Counter())["right"] >= len(names)
    return outcomes


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=300)
def test_a_slice_of_the_catalogue(ms_mesh):
    check(ms_mesh, random.Random(0).sample(sorted(catalogue()), 30), cases=2)


@pytest.mark.ranks(2, timeout=300)
def test_ops_whose_rules_have_been_wrong(ms_mesh):
    outcomes = check(ms_mesh, TREACHEROUS, cases=8)
    assert [name for name in TREACHEROUS if not outcomes[name]["right"]] == []


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.ranks(2, timeout=1100)
@pytest.mark.parametrize("part", range(4))
def test_the_whole_catalogue(ms_mesh, part):
    check(ms_mesh, sorted(catalogue())[part::4], cases=1 if DEVICE == "sim" else 4)  # sim is slow.


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.ranks(2, timeout=1100)
@pytest.mark.parametrize("part", range(4))
def test_second_derivatives_of_the_whole_catalogue(ms_mesh, part):
    names = sorted(name for name, op in catalogue().items() if op.supports_autograd)
    check(ms_mesh, names[part::4], cases=1 if DEVICE == "sim" else 3, twice=True)


def test_the_manual_lists_the_rules_that_are_relied_on():
    page = (Path(__file__).parents[3] / "docs" / "distributed.md").read_text()
    listed = page.partition("### DTensor's rules")[2].split("\n\n")[2]
    assert set(re.findall(r"`(\w+)`", listed)) == TESTED
