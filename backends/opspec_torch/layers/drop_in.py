"""Our layers under the name of the `inplace_abn` package."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import opspec_torch
from opspec_torch import abn, functions, group

_NAME, _VERSION = "inplace_abn", "1.1.0"


def install_as_inplace_abn() -> None:
    """Make `import inplace_abn` and its submodules give our layers, in this process.

    Call it before importing a library, or loading a pickled model, that uses that package. Calling
    it again does nothing.
    """
    present = sys.modules.get(_NAME)
    if present is None:
        package = module_from_spec(ModuleSpec(_NAME, None, is_package=True))
        vars(package).update(abn=abn, functions=functions, group=group, __version__=_VERSION)
        for name in ("ABN", "InPlaceABN", "InPlaceABNSync", *group.__all__):
            setattr(package, name, getattr(opspec_torch, name))
        sys.modules[_NAME] = package
    elif getattr(present, "ABN", None) is not abn.ABN:
        raise RuntimeError(
            f"another inplace_abn is already imported ({present!r}), and what imported it would "
            "keep its layers; call install_as_inplace_abn() first"
        )
    for name, module in (("abn", abn), ("functions", functions), ("group", group)):
        sys.modules[f"{_NAME}.{name}"] = module
