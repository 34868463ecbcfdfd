"""Which devices there are to test on."""

import torch

from modestack._torch import sim
from modestack.testing._sim_libraries import patch_libraries


def accelerator_type() -> str | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return None if accelerator is None else accelerator.type


def present_types() -> list[str]:
    """cpu, then the accelerator if there is one."""
    accelerator = accelerator_type()
    return ["cpu"] if accelerator is None else ["cpu", accelerator]


def enable_sim() -> None:
    """Adds the simulated accelerator, `sim:0` and `sim:1`, to this process.

    It becomes `torch.accelerator`, in place of any real one, for every thread and for the life of
    the process. A second call does nothing. Raises `RuntimeError` if another out-of-tree backend
    is loaded, because torch has room for only one.
    """
    if sim.is_enabled():
        return
    if holder := sim.slot_holder():
        raise RuntimeError(
            f"Cannot enable sim: the backend {holder!r} already holds torch's one slot for an "
            "out-of-tree device (PrivateUse1). Use sim in a process that does not load it."
        )
    sim.enable()
    patch_libraries()
