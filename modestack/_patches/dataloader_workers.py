"""DataLoader workers build cpu batches, whatever accelerator their parent has as its default.

A forked worker cannot use the device at all. What a worker then sets for itself is left alone.
"""

from modestack._devices.resolve import is_accelerator
from modestack._dispatch.device_mode import DeviceMode
from modestack._scopes.device import device, get_default_device, set_default_device
from modestack._torch.cpu_only import at_worker_start
from modestack._torch.function_modes import entries


def _return_to_cpu() -> None:
    if not any(isinstance(entry, DeviceMode) for entry in entries()):
        return  # A default that torch's own setter made keeps torch's behaviour.
    if is_accelerator(get_default_device()):
        set_default_device("cpu")
    # If that changed nothing, the parent forked inside a scope, which never ends here.
    if is_accelerator(get_default_device()):
        device("cpu").__enter__()


at_worker_start(_return_to_cpu)
