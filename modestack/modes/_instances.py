"""Finding objects of torch's that nobody hands to us, to tell whether a warning is due."""

import gc
from typing import TypeVar

_T = TypeVar("_T")


def instances(cls: type[_T]) -> list[_T]:
    """This looks at every object in the process, so ask only on the way to a warning."""
    # `isinstance` would read each object's `__class__`, which runs the code of a proxy.
    return [found for found in gc.get_objects() if cls in type(found).__mro__]
