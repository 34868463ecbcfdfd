"""Waiting for a module to be imported, because importing Dynamo, for one, takes a second."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from typing_extensions import override


class _Watcher(MetaPathFinder, Loader):
    """Stands in for the loader of one module, until that module is loaded."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.name = name
        self.callback = callback

    @override
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None and spec.loader is not None:
                self.spec, self.loader = spec, spec.loader
                spec.loader = self
                return spec
        return None

    @override
    def exec_module(self, module: ModuleType) -> None:
        self.spec.loader = module.__loader__ = self.loader
        self.loader.exec_module(module)
        sys.meta_path.remove(self)
        self.callback(module)


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback` with the module: now if it is loaded, and otherwise as soon as it is."""
    if name in sys.modules:
        callback(importlib.import_module(name))  # this waits if another thread is still loading it
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))
