"""Gets sim past the libraries that look a device's name up in a list of real ones."""

import functools
import os
from typing import Any, Self

import torch

from modestack._torch import sim
from modestack._torch.after_import import after_import


class _MovesTensors:
    """An open safetensors file, or a slice of one, whose tensors go from the cpu to a device."""

    def __init__(self, source: Any, device: torch.device) -> None:
        self._source, self._device = source, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> Self:
        self._source.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._source.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index].to(self._device)

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}

    def get_slice(self, name: str) -> "_MovesTensors":
        return _MovesTensors(self._source.get_slice(name), self._device)


def _patch_safe_open(module: Any) -> None:
    """safetensors parses the device's name in Rust. PEFT passes it the accelerator's."""
    original = module.safe_open

    @functools.wraps(original, updated=())
    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] != "sim":
            return original(filename, framework, device, **options)
        return _MovesTensors(original(filename, framework, "cpu", **options), torch.device(device))

    module.safe_open = safe_open


def _patch_training_arguments(module: Any) -> None:
    """`Trainer` would send batches to the cpu, while accelerate sends the model to sim."""
    original = module.TrainingArguments.device

    def device(arguments: Any) -> Any:
        own = original.fget(arguments)  # This also sets `distributed_state`.
        accelerates = getattr(arguments.distributed_state, "device", own)
        return sim.memory.resolve(accelerates) if accelerates.type == "sim" else own

    module.TrainingArguments.device = property(device, doc=original.__doc__)


def patch_libraries() -> None:
    # `from_pretrained` looks for prebuilt kernels, and raises for a device that it does not know.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # Importing transformers in advance would take seconds.
    after_import("safetensors", _patch_safe_open)
    after_import("safetensors.torch", _patch_safe_open)
    after_import("transformers.training_args", _patch_training_arguments)
