"""What `modestack run` sets up, in its own process and with `--children` in those that follow."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.overrides import TorchFunctionMode

from modestack._cli.mode_option import make_mode
from modestack._patches.install import install
from modestack._scopes.device import set_default_device
from modestack._scopes.use import Handle, enable

_inherited: list[Handle] = []


def set_device(name: str) -> None:
    if name.partition(":")[0] == "sim":
        from modestack.testing import enable_sim  # here, so that other runs do not load it

        enable_sim()
    set_default_device(int(name) if name.isdigit() else name)


@dataclasses.dataclass
class Settings:
    """The options as they were typed. Each process makes its own modes, and resolves "auto"."""

    device: str | None
    modes: list[str]
    tasks: bool
    threads: bool
    folders: list[str]
    """Where else a mode's module may be: beside the script, or in the working directory."""
    packages: list[str] = dataclasses.field(default_factory=list)
    """What making the modes has imported."""

    def apply(
        self,
        make: Callable[[str], TorchFunctionMode] = make_mode,
        set_device: Callable[[str], None] = set_device,
    ) -> list[Handle]:
        install(tasks=self.tasks, threads=self.threads)
        # `modestack run` may itself be a child, as under torchrun. Its own modes then win.
        while self.modes and _inherited:
            _inherited.pop().remove()
        found_at, loaded = len(sys.path), set(sys.modules)
        sys.path += self.folders
        try:
            modes = list(map(make, self.modes))
        finally:
            for folder in self.folders:
                del sys.path[sys.path.index(folder, found_at)]
        names = [*(sys.modules.keys() - loaded), *self.modes]
        self.packages = sorted({name.partition(":")[0].partition(".")[0] for name in names})
        if self.device is not None:
            set_device(self.device)
        return list(map(enable, modes))

    def pass_on(self) -> None:
        """Has each Python that is started with this environment call `inherit`."""
        os.environ["MODESTACK_RUN"] = json.dumps(dataclasses.asdict(self))
        folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def inherit(settings: dict[str, Any]) -> None:
    _inherited.extend(Settings(**settings).apply())
