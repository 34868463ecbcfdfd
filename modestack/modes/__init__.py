"""Ready-made modes, and `materialize`."""

from modestack import _pickles
from modestack.modes._check_finite import CheckFinite
from modestack.modes._default_dtype import DefaultDtype
from modestack.modes._materialize import materialize
from modestack.modes._meta_init import MetaInit
from modestack.modes._patch import Patch
from modestack.modes._record import Record
from modestack.modes._replace import Replace
from modestack.modes._skip_init import SkipInit
from modestack.modes._trace import Trace
from modestack.modes._trace_rows import Difference

__all__ = [
    "CheckFinite",
    "DefaultDtype",
    "Difference",
    "MetaInit",
    "Patch",
    "Record",
    "Replace",
    "SkipInit",
    "Trace",
    "materialize",
]

_pickles.publish(__name__)
