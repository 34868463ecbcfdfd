"""Runs a script or module as `python` itself would."""

import importlib.util
import os
import runpy
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType


@dataclass
class Program:
    target: str
    is_module: bool
    arguments: list[str]

    def prepare(self) -> None:
        sys.argv = [self.target, *self.arguments]
        if not sys.flags.safe_path:
            script = os.path.realpath(self.target)
            folder = script if os.path.isdir(script) else os.path.dirname(script)
            sys.path[0] = os.getcwd() if self.is_module else folder

    def problem(self) -> str | None:
        if not self.is_module:
            if os.path.exists(self.target):
                return None
            return f"cannot find the script {self.target!r}: check the path, or use -m for a module"
        if is_installed(self.target):
            return None
        return f"cannot find the module {self.target!r}: check the name, and that it is installed"

    def run(self) -> int:
        try:
            if self.is_module:
                self._run_module()
            elif os.path.isdir(self.target) or self.target.endswith((".zip", ".pyz", ".pyc")):
                runpy.run_path(self.target, run_name="__main__")
            else:
                self._run_script()
        except Exception as error:
            show_error(error)
            return 1
        return 0

    def _run_module(self) -> None:
        # `runpy.run_module` would put the old `__main__` back before threads and atexit had run.
        sys.modules["__main__"] = ModuleType("__main__")
        runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]

    def _run_script(self) -> None:
        path = os.path.abspath(self.target)
        loader = SourceFileLoader("__main__", path)
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        main.__dict__["__builtins__"] = sys.modules["builtins"]
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def is_installed(module: str) -> bool:
    """It imports the module's packages, and lets their errors through."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError as error:
        if users_traceback(error) is not None:
            raise  # the package is there, and lacks something
        return False
    except ValueError:
        return False


def users_traceback(error: Exception) -> TracebackType | None:
    """The traceback from its first frame that is not part of finding and starting the program."""
    traceback = error.__traceback__
    while traceback is not None:
        module = traceback.tb_frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] not in ("modestack", "runpy", "pkgutil", "importlib"):
            break
        traceback = traceback.tb_next
    return traceback


def show_error(error: Exception) -> None:
    """Prints it as Python would have, had it run the user's code directly."""
    error.__traceback__ = users_traceback(error)
    sys.excepthook(type(error), error, error.__traceback__)
