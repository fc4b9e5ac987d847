"""`os` and `time` as they were at start-up, for code that runs while a test may have replaced them.

Tools such as pyfakefs and freezegun also swap every alias that a module holds, but do not look inside these.
"""

import types
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import os
    import time
else:
    os, time = (types.SimpleNamespace(**vars(__import__(name))) for name in ("os", "time"))

__all__ = ["os", "time"]
