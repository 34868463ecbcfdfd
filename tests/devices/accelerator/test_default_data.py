"""torch.utils.data under an accelerator default."""

import functools
import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import modestack as ms

# Only a forked worker inherits its parent's default, and since Python 3.14 one must ask for a fork.
ForkingLoader = functools.partial(DataLoader, num_workers=1, multiprocessing_context="fork")

ORDERS = {
    "shuffle": lambda g: [int(i) for i in DataLoader(range(9), shuffle=True, generator=g)],
    "random_split": lambda g: [list(part) for part in data.random_split(range(9), [4, 5], g)],
    "random": lambda g: list(data.RandomSampler(range(9), num_samples=12, generator=g)),
    "replacement": lambda g: list(data.RandomSampler(range(9), True, 40, g)),
    "subset": lambda g: list(data.SubsetRandomSampler(range(9), g)),
    "weighted": lambda g: list(data.WeightedRandomSampler([1, 2, 3, 4], 9, generator=g)),
    "weighted by a tensor": lambda g: list(data.WeightedRandomSampler(torch.ones(9), 5, False, g)),
    "distributed": lambda g: list(data.DistributedSampler(range(9), 2, 1, seed=3)),
    "datapipe": lambda g: [
        int(i) for i in DataLoader(IterableWrapper(range(9)).shuffle(), generator=g)
    ],
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_seeded_generator_gives_the_cpus_order(order, as_on_cpu):
    def two_epochs():
        generator = torch.Generator().manual_seed(1)
        return order(generator), order(generator)

    as_on_cpu(two_epochs)


@pytest.mark.parametrize("own_generator", [False, True])
def test_shuffling_works_with_no_generator_or_the_devices(default, own_generator):
    generators = torch.get_device_module(default).default_generators
    generator = generators[default.index] if own_generator else None
    order = [int(i) for i in DataLoader(range(30), shuffle=True, generator=generator)]
    assert order != sorted(order) == list(range(30))
    assert sorted(i for part in data.random_split(range(4), [2, 2]) for i in part) == [0, 1, 2, 3]


class Made(data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        asked = torch.ones(1, device=torch.get_default_device())
        return torch.full((2,), index), asked, index, 0.5, np.ones(2), torch.rand(1) * 0


def devices_of(loader):
    batches = list(loader)
    assert batches[1][0].tolist() == [[1, 1]]
    return {tensor.device for batch in batches for tensor in batch}


@pytest.mark.parametrize("pin_memory", [False, True])
def test_workers_build_cpu_batches(default, pin_memory):
    torch.ones(1)  # the device is in use, so a forked child cannot have it
    loader = ForkingLoader(Made(), pin_memory=pin_memory)
    assert devices_of(loader) == {torch.device("cpu")}
    assert next(iter(loader))[0].is_pinned() == pin_memory
    assert torch.ones(1).device == default


@pytest.mark.parametrize("scope", [ms.device, torch.device])
def test_workers_build_cpu_batches_inside_a_scope(default, scope):
    with scope(default):
        assert devices_of(ForkingLoader(Made())) == {torch.device("cpu")}


def test_a_worker_keeps_its_modes_and_may_choose_a_device(default):
    def look(batch):
        with ms.device("meta"):
            inside = torch.ones(1).device.type
        return inside, torch.ones(1).device.type, ms.find(ms.Mode) is not None

    with ms.Mode():
        assert list(ForkingLoader([0], collate_fn=look)) == [("meta", "cpu", True)]


def test_other_children_keep_the_default(default):
    def child():
        assert ms.get_default_device() == default

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_of_the_main_process_stay_on_the_device(default, pin_memory):
    assert devices_of(DataLoader(Made(), pin_memory=pin_memory)) == {default}


def test_host_batches_are_still_pinned(default):
    (batch,) = DataLoader([torch.ones(2, device="cpu")], pin_memory=True)
    assert batch.is_pinned()


@pytest.mark.requires_capability("pinned_memory")
def test_a_pinned_factory_stays_on_the_host(default):
    assert torch.empty(4, pin_memory=True).is_pinned()
    assert torch.tensor([1], pin_memory=True).is_cpu
