"""The `modestack` command."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from modestack._cli.run_program import Program, is_installed, show_error, users_traceback
from modestack._patches.install import install
from modestack._scopes.device import set_default_device
from modestack._scopes.use import enable


def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    parser = argparse.ArgumentParser(prog="modestack", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="show versions, devices and their capabilities")
    run = commands.add_parser(
        "run",
        help="run an unmodified script under modestack.install()",
        usage="modestack run [options] (script.py | -m module) [args]",
        allow_abbrev=False,
    )
    run.add_argument(
        "--device", help="the default device: cpu, meta, cuda:1, an index, auto, sim, ..."
    )
    run.add_argument(
        "--mode",
        action="append",
        default=[],
        metavar="pkg.module:Class",
        help="a mode to enable, made with no arguments; later ones go on top",
    )
    switch = argparse.BooleanOptionalAction
    run.add_argument(
        "--tasks", action=switch, default=True, help="each asyncio task has its scopes"
    )
    run.add_argument("--threads", action=switch, default=False, help="threads inherit the default")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, not a script")
    run.add_argument("target", help="the script or module; what follows is passed to it")
    return parser, run


def _split(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our arguments and the program's. Argparse alone would drop a `--` from the program's."""
    for index in range(1, len(argv) if argv[:1] == ["run"] else 0):
        if argv[index].startswith("-m") and len(argv[index]) > 2:
            return [*argv[:index], "-m", argv[index][2:]], list(argv[index + 1 :])
        if not argv[index].startswith("-") and argv[index - 1] not in ("--device", "--mode"):
            return list(argv[: index + 1]), list(argv[index + 1 :])
    return list(argv), []


def _find(name: str) -> Any:
    """`pkgutil.resolve_name`, which in `pkg.module.Class` would hide why an import failed."""
    module = name.rpartition(".")[0]
    if ":" not in name and module and is_installed(module):
        importlib.import_module(module)
    return pkgutil.resolve_name(name)


def _make_mode(name: str, parser: argparse.ArgumentParser) -> TorchFunctionMode:
    try:
        mode = _find(name)()
    except Exception as error:
        if users_traceback(error) is None and not isinstance(error, SyntaxError):
            parser.error(
                f"--mode {name}: {error}. Name a class of modes that takes no arguments, as "
                "pkg.module:Class"
            )
        show_error(error)
        parser.exit(1, f"{parser.prog}: --mode {name} raised the error above\n")
    if not isinstance(mode, TorchFunctionMode):
        parser.error(f"--mode {name} is not a mode: name a subclass of modestack.Mode")
    return mode


def _set_device(name: str) -> None:
    if name.partition(":")[0] == "sim":
        from modestack.testing import enable_sim  # here, so that other runs do not load it

        enable_sim()
    set_default_device(int(name) if name.isdigit() else name)


def main(argv: Sequence[str] | None = None) -> int:
    ours, theirs = _split(sys.argv[1:] if argv is None else argv)
    parser, run = _parsers()
    options = parser.parse_args(ours)
    if options.command == "doctor":
        from modestack.testing import _doctor  # here, so that `run` does not load it

        return _doctor.main()

    program = Program(options.target, options.is_module, theirs)
    program.prepare()
    install(tasks=options.tasks, threads=options.threads)
    # A mode may live beside the script or in the working directory, however we were started.
    found_at = len(sys.path)
    sys.path.append(os.getcwd())
    modes = [_make_mode(name, run) for name in options.mode]
    del sys.path[sys.path.index(os.getcwd(), found_at)]
    if options.device is not None:
        try:
            _set_device(options.device)
        except (RuntimeError, ValueError) as error:
            run.error(f"--device {options.device}: {error}")
    for mode in modes:
        enable(mode)
    if (problem := program.problem()) is not None:  # this imports a module's packages
        run.error(problem)
    return program.run()
