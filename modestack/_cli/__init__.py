"""The `modestack` command. It may use the core and `testing`."""

from modestack._cli.commands import main

__all__ = ["main"]
