"""``modestack doctor``: versions, the native module, devices and the capability table."""

import importlib.metadata
import platform
import textwrap

import torch

from modestack._tables import as_table
from modestack._torch import TESTED_RELEASES, gates
from modestack.testing._capabilities import declared_types, known_names, supports
from modestack.testing._devices import present_types

_WORDS = {True: "yes", False: "no", None: "undeclared"}


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _describe(device_type: str) -> str:
    if device_type == "cpu":
        return f"{platform.machine()}, {torch.get_num_threads()} thread(s)"
    return f"{torch.accelerator.device_count()} device(s)"


def _native_module() -> str:
    try:
        reason = gates.why_off()
    except ValueError as error:
        reason = str(error)
    return f"off: {reason}" if reason else "on, under install() and modestack run"


def _print_table(title: str, rows: list[list[str]]) -> None:
    print(title, textwrap.indent(as_table(rows), "  "), "", sep="\n")


def main() -> int:
    """Prints the report, and returns the exit code."""
    versions = [
        ["modestack", _version("modestack")],
        ["torch", f"{torch.__version__} (tested with {', '.join(TESTED_RELEASES)})"],
        ["python", platform.python_version()],
        ["pytest", _version("pytest")],
    ]
    _print_table("Versions", versions)
    _print_table("Speed", [["native module", _native_module()]])

    present = present_types()
    absent = {name: "not present" for name in declared_types() if name not in present}
    if "sim" in absent:
        absent["sim"] = "simulated; off until enable_sim() or --modestack-device=sim"
    devices = {name: _describe(name) for name in present} | absent
    _print_table("Devices", [list(row) for row in devices.items()])

    columns = list(dict.fromkeys([*present, "sim"]))
    rows = [[name, *(_WORDS[supports(d, name)] for d in columns)] for name in known_names()]
    _print_table("Capabilities", [["", *columns], *rows])
    return 0
