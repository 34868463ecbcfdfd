"""DataLoader workers build cpu batches, whatever accelerator their parent has as its default.

A forked worker cannot use the device at all. What a worker then sets for itself is left alone.
"""

from ._device import device, get_default_device, set_default_device
from ._factories import is_accelerator
from ._placer import Placer
from ._torch.host import at_worker_start
from ._torch.stack import entries


def _return_to_cpu() -> None:
    if not any(isinstance(entry, Placer) for entry in entries()):
        return  # a default of torch's own is none of our business
    if is_accelerator(get_default_device()):
        set_default_device("cpu")
    if is_accelerator(get_default_device()):  # a scope of the parent's, which never ends here
        device("cpu").__enter__()


at_worker_start(_return_to_cpu)
