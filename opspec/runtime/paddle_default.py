"""Loads the `paddle` backend when imported, out of sight of Paddle's default `to_static`.

That simulates each function that it meets, and crashes on a search of the entry points. It leaves
a module's own statements alone.
"""

import sys

from opspec.runtime.loading import load

_core = sys.modules["paddle"].framework.core
_translator = _core.set_eval_frame(None)
try:
    OPS = load("paddle")
finally:
    _core.set_eval_frame(_translator)
