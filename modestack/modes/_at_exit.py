"""Under `modestack run`, a program has no block after which to print what a mode has seen."""

import atexit
import functools
import sys

import modestack as ms


@functools.cache
def print_at_exit(cls: type[ms.Mode]) -> None:
    """Has each mode of this class that is still on when the program ends printed to stderr."""

    @atexit.register
    def report() -> None:
        for layer in ms.stack():
            if isinstance(layer.mode, cls):
                print(layer.mode, file=sys.stderr)
