"""`python -m modestack`."""

from modestack._cli.commands import main

if __name__ == "__main__":
    raise SystemExit(main())
