"""Writes the pickles that every later release must load, one file for each format version.

Put the release and this tests folder on `PYTHONPATH`, and run `python - OUT < make_pickles.py`.
Read from stdin, the script leaves no local path in the pickles.
"""

import pickle
import sys
from pathlib import Path

import torch

import modestack as ms
from helpers.sample_modes import PlainScale, Scale, Shift


def recorded():
    with ms.modes.Record() as record:
        torch.ones(2, 3).sin()
    return record


def snapshot_of_scopes():
    ms.set_default_device("cpu")
    handle = ms.enable(Scale(5))
    with ms.device("meta"), Scale(2), ms.use(PlainScale(3)):
        snapshot, layers = ms.snapshot(), ms.stack()
    handle.remove()
    ms.set_default_device(None)
    return snapshot, layers


def used(scope):
    with scope:
        torch.ones(1).sin()
    return scope


def objects():
    snapshot, layers = snapshot_of_scopes()
    modules = (ms, ms.modes, ms.distributed, ms.testing)
    return {
        "names": {f"{m.__name__}:{n}": getattr(m, n) for m in modules for n in m.__all__},
        "CheckFinite": used(ms.modes.CheckFinite(inf=True)),
        "DefaultDtype": used(ms.modes.DefaultDtype(torch.float64)),
        "MetaInit": used(ms.modes.MetaInit()),
        "Record": recorded(),
        "Record.rows": recorded().rows,
        "Replace": used(ms.modes.Replace({torch.sin: torch.cos})),
        "SkipInit": used(ms.modes.SkipInit()),
        "Mode": used(Scale(2)),
        "device": used(ms.device("meta")),
        "use": used(ms.use(Scale(2), PlainScale(3), below=Shift)),
        "suspend": used(ms.suspend(Scale)),
        "suspend_all": used(ms.suspend_all()),
        "empty Snapshot": ms.snapshot(),
        "Snapshot": snapshot,
        "restore": snapshot.restore(),
        "Layer": layers[-1],
        "fingerprint": ms.fingerprint(torch.ones(2, 3), [1, "a"], scale={"x": 2.0}),
        "StackError": ms.StackError("a message"),
        "Capability": ms.testing.Capability.DISTRIBUTED_BACKEND,
        "CommTensor": ms.distributed.CommTensor(torch.arange(3.0)),
        "auto_wait": used(ms.distributed.auto_wait()),
    }


if __name__ == "__main__":
    pickles = {}
    for name, value in objects().items():
        try:
            pickles[name] = pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            print(f"{name} does not pickle in this release: {error}")
    Path(sys.argv[1]).write_bytes(pickle.dumps(pickles))
