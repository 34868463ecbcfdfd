"""Gives a process that `modestack run --children` has led to the same device and modes.

Python runs this before the program. Many children never use torch, and others set variables before
they import it, so the work waits until the program has imported torch. Until then this file can
use only the standard library.
"""

import importlib
import json
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # The import that is running us expects to find one.


def _apply(settings: dict[str, Any]) -> None:
    # The parent may have found modestack in its working directory.
    end = len(sys.path)
    sys.path.append(root := os.path.dirname(os.path.dirname(os.path.dirname(_HERE))))
    try:
        from modestack._cli.settings import inherit

        inherit(settings)
    except Exception as error:  # An ImportError could be taken to mean that torch is absent.
        raise RuntimeError(
            f"`modestack run --children` cannot give this process its device and modes: {error}. "
            "To start a process without them, remove MODESTACK_RUN from its environment."
        ) from error
    finally:
        del sys.path[sys.path.index(root, end)]


def _after_torch(packages: set[str], callback: Callable[[], None]) -> None:
    """Calls back once torch is imported, and none of `packages` is only half imported.

    A mode's own module may be the first to import torch. An import hook sees only the start of an
    import, so this wraps the function that every import of a new module goes through.
    """
    machinery: Any = sys.modules["_frozen_importlib"]
    load = machinery._find_and_load
    unfinished: list[str] = []
    # A fork server must not start an accelerator, which its children could then not use.
    is_server = any("from multiprocessing.forkserver import" in word for word in sys.orig_argv)
    server = os.getpid() if is_server else None
    done = False

    def check() -> None:
        nonlocal done
        if done or "torch" not in sys.modules or os.getpid() == server:
            return
        if not packages.isdisjoint(unfinished):
            return
        if threading.current_thread() is not threading.main_thread():
            warnings.warn(
                "This process has imported torch on another thread, so its main thread lacks the "
                "device and modes of `modestack run --children`. Import torch on the main thread.",
                RuntimeWarning,
                stacklevel=1,
            )
        else:
            done = True
            if machinery._find_and_load is watched_load:
                machinery._find_and_load = load
            callback()

    def watched_load(name: str, *args: Any) -> Any:
        unfinished.append(package := name.partition(".")[0])
        try:
            module = load(name, *args)
        finally:
            unfinished.remove(package)
        check()
        return module

    machinery._find_and_load = watched_load
    if is_server:
        os.register_at_fork(after_in_child=check)
    check()


def _start(settings: dict[str, Any]) -> None:
    _after_torch({"torch", "modestack", *settings["packages"]}, lambda: _apply(settings))


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()
    finally:
        if os.environ.get("MODESTACK_RUN"):
            _start(json.loads(os.environ["MODESTACK_RUN"]))
