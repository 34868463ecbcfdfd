"""The `modestack` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial

from torch.overrides import TorchFunctionMode

from modestack._cli.mode_option import make_mode
from modestack._cli.run_program import Program, show_error, users_traceback
from modestack._cli.settings import Settings, set_device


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
        metavar="pkg.module:Class[(args)]",
        help="a mode to enable, with literals or dtypes as arguments; later ones go on top",
    )
    switch = argparse.BooleanOptionalAction
    run.add_argument(
        "--tasks", action=switch, default=True, help="each asyncio task has its scopes"
    )
    run.add_argument("--threads", action=switch, default=False, help="threads inherit the default")
    run.add_argument(
        "--children",
        action=switch,
        default=False,
        help="Python processes that the program starts get the same device and modes",
    )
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


def _make_mode(parser: argparse.ArgumentParser, text: str) -> TorchFunctionMode:
    try:
        return make_mode(text)
    except Exception as error:
        if users_traceback(error) is None and not isinstance(error, SyntaxError):
            parser.error(
                f"--mode {text}: {error}. Name a class of modes as pkg.module:Class, or with "
                "literal arguments as 'pkg.module:Class(1, dtype=torch.float16)'"
            )
        show_error(error)
        parser.exit(1, f"{parser.prog}: --mode {text} raised the error above\n")


def _set_device(parser: argparse.ArgumentParser, name: str) -> None:
    try:
        set_device(name)
    except (RuntimeError, ValueError) as error:
        parser.error(f"--device {name}: {error}")


def main(argv: Sequence[str] | None = None) -> int:
    ours, theirs = _split(sys.argv[1:] if argv is None else argv)
    parser, run = _parsers()
    options = parser.parse_args(ours)
    if options.command == "doctor":
        from modestack.testing import _doctor  # here, so that `run` does not load it

        return _doctor.main()

    program = Program(options.target, options.is_module, theirs)
    program.prepare()
    folders = [os.path.abspath(sys.path[0]), os.getcwd()]
    settings = Settings(options.device, options.mode, options.tasks, options.threads, folders)
    settings.apply(partial(_make_mode, run), partial(_set_device, run))
    if options.children:
        settings.pass_on()
    if (problem := program.problem()) is not None:  # this imports a module's packages
        run.error(problem)
    return program.run()
