import importlib
import pkgutil


def modules(prefix):
    """The modules here whose names start so, in the order of their names."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return [importlib.import_module(f"support.{name}") for name in names if name.startswith(prefix)]
