"""Pickles made by earlier releases load, and do what the objects did then."""

import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import modestack as ms
from helpers.sample_modes import PlainScale, Scale, Shift, lands_on, modes_on

PICKLES = pickle.loads((Path(__file__).parent / "version_1.pickle").read_bytes())


@pytest.fixture(params=["as released", "pickled again"])
def load(request):
    def load(name):
        value = pickle.loads(PICKLES[name])
        return value if request.param == "as released" else pickle.loads(pickle.dumps(value))

    return load


def test_a_pickle_loads_in_a_process_that_has_not_imported_modestack():
    script = f"import pickle; pickle.loads({PICKLES['CommTensor']!r})"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_references_to_public_names(load):
    names = load("names")
    assert names["modestack:checkpoint"] is ms.checkpoint
    assert names == {name: pkgutil.resolve_name(name) for name in names}


def test_ready_made_modes(load):
    with load("CheckFinite"), pytest.raises(FloatingPointError):
        torch.ones(1) / 0
    with load("DefaultDtype"):
        assert torch.ones(1).dtype == torch.float64
    with load("MetaInit"):
        assert torch.nn.Linear(2, 2).weight.is_meta
    with load("Replace"):
        assert torch.zeros(()).sin() == 1
    with load("SkipInit"):
        assert torch.nn.init.normal_(torch.zeros(())) == 0


def test_a_record_keeps_its_rows_and_adds_to_them(load):
    record = load("Record")
    for rows in (record.rows, load("Record.rows")):
        assert {name: row.calls for name, row in rows.items()} == {"torch.ones": 1, "Tensor.sin": 1}
    with record:
        torch.zeros(1)
    assert len(record.rows) == 3 and "sin" in str(record)


def test_scopes(load):
    with load("Mode"):
        assert torch.ones(()) == 2
    with load("device"):
        assert lands_on() == "meta"
    with Shift(1), load("use"):
        assert torch.ones(()) == (1 * 2 * 3) + 1
    with Scale(2), Shift(1), load("suspend"):
        assert torch.ones(()) == 2
    with Shift(1), ms.device("meta"), load("suspend_all"):
        assert torch.ones(()) == 1
    with load("auto_wait"):
        assert torch.ones(()) == 1


def test_snapshots(load):
    with ms.device("meta"), load("empty Snapshot").restore():
        assert ms.stack() == ()
    for scope in (load("Snapshot").restore(), load("restore")):
        with scope:
            assert lands_on() == "meta"
            found = [(type(mode), mode.factor) for mode in modes_on()]
            assert found == [(Scale, 5), (Scale, 2), (PlainScale, 3)]


def test_a_fingerprint_finds_its_equal_in_a_dict(load):
    fresh = ms.fingerprint(torch.ones(2, 3), [1, "a"], scale={"x": 2.0})
    assert {load("fingerprint"): "found"}[fresh] == "found"


def test_values(load):
    assert type(load("StackError")) is ms.StackError and load("StackError").args == ("a message",)
    assert load("Capability") == ms.testing.Capability.DISTRIBUTED_BACKEND
    assert load("Layer").mode.factor == 3 and load("Layer").opened_at.startswith("<stdin>:")
    assert type(load("CommTensor")) is ms.distributed.CommTensor
    assert load("CommTensor").tolist() == [0, 1, 2]


def test_a_layer_that_holds_the_device():
    # The release made this from `ms.stack()[0]`, with a default, a suspension and a device scope.
    layer = pickle.loads((Path(__file__).parent / "version_1_device_layer.pickle").read_bytes())
    for loaded in (layer, pickle.loads(pickle.dumps(layer))):
        assert loaded.opened_at.startswith("<stdin>:")
        with ms.use(loaded.mode):
            assert lands_on() == "meta"
