"""The one exception of our own."""


class StackError(RuntimeError):
    """The mode stack is not as modestack left it, or a scope was left where it is not open."""
