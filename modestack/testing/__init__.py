"""Tools for testing modes on devices and ranks that the machine may not have.

Only `modestack.testing.plugin` needs pytest.
"""

from modestack import _pickles
from modestack.testing._capabilities import Capability, register_capabilities
from modestack.testing._check_mode import check_mode
from modestack.testing._devices import enable_sim
from modestack.testing._unittest import requires_capability

__all__ = ["Capability", "check_mode", "enable_sim", "register_capabilities", "requires_capability"]

_pickles.publish(__name__)
