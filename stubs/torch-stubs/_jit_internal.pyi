from collections.abc import Callable, Mapping
from typing import Any

boolean_dispatched: Mapping[Callable[..., Any], dict[str, Any]]
