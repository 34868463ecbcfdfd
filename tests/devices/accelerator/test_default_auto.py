"""Choosing the default: "auto", an index, or a type alone."""

import pytest
import torch

import modestack as ms

TORCHRUN, MPI, SLURM = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"


@pytest.fixture(autouse=True)
def launch(default, monkeypatch):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")

    def launch(variables):
        for name in (TORCHRUN, MPI, SLURM):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    yield launch
    torch.accelerator.set_device_index(default.index)


@pytest.mark.parametrize(
    ("variables", "index"),
    [
        ({}, 0),
        ({TORCHRUN: "1"}, 1),
        ({MPI: "1"}, 1),
        ({SLURM: "1"}, 1),
        ({TORCHRUN: "0", MPI: "1", SLURM: "1"}, 0),
        ({MPI: "0", SLURM: "1"}, 0),
        ({TORCHRUN: "", SLURM: "1"}, 1),
        ({TORCHRUN: "1", "LOCAL_WORLD_SIZE": "64"}, 1),
    ],
)
def test_auto_takes_the_launchers_index_and_makes_it_current(launch, default, variables, index):
    launch(variables)
    ms.set_default_device("auto")
    expected = torch.device(default.type, index)
    assert ms.get_default_device() == torch.ones(1).device == expected
    assert torch.ones(1, device=default.type).device == expected


def test_auto_keeps_the_current_device_when_there_is_no_launcher(launch):
    launch({})
    torch.accelerator.set_device_index(1)
    ms.set_default_device("auto")
    assert ms.get_default_device().index == 1


@pytest.mark.parametrize("name", [TORCHRUN, MPI, SLURM])
@pytest.mark.parametrize("value", ["64", "-1", "one"])
def test_a_bad_index_is_an_error_that_changes_nothing(launch, default, name, value):
    launch({name: value})
    with pytest.raises((RuntimeError, ValueError), match=f"{name}.*{value}"):
        ms.set_default_device("auto")
    assert ms.get_default_device() == default
    assert torch.accelerator.current_device_index() == default.index


def test_one_visible_device_means_index_0_except_under_torchrun(launch, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    for name in (MPI, SLURM):
        launch({name: "3"})
        ms.set_default_device("auto")
        assert ms.get_default_device().index == 0
    launch({TORCHRUN: "1", SLURM: "0"})
    with pytest.raises(RuntimeError, match="LOCAL_RANK=1, but this process sees only 1"):
        ms.set_default_device("auto")


def test_an_int_is_an_index_and_a_type_follows_the_current_device(default):
    ms.set_default_device(1)
    assert torch.ones(1).device == torch.device(default.type, 1)
    assert torch.accelerator.current_device_index() == 0
    ms.set_default_device(default.type)
    for index in (1, 0):
        torch.accelerator.set_device_index(index)
        made = (torch.ones(1), torch.tensor([1]), torch.rand(1, generator=torch.Generator()))
        assert {tensor.device.index for tensor in made} == {index}
        assert ms.get_default_device() == made[0].device == torch.get_default_device()
