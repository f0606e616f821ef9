"""The conformance suite behind the `opspec` command, and its judge for use in tests."""

import importlib
from typing import TYPE_CHECKING

_MODULE_OF = {
    "assert_conforms": "compare.assertion",
    "assert_matches": "kernels",
    "assert_traces_agree": "compare.traces",
}
__all__ = list(_MODULE_OF)

if TYPE_CHECKING:
    from opspec_conformance.compare.assertion import assert_conforms as assert_conforms
    from opspec_conformance.compare.traces import assert_traces_agree as assert_traces_agree
    from opspec_conformance.kernels import assert_matches as assert_matches
else:
    # On first use, so that the command and the pytest plugin start without NumPy.
    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
