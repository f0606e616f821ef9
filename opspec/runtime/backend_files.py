"""Import a backend's file, so that it gets the modules beside it and hides no library.

`sys.modules` has one entry for each name, which is too few when two backends each have a
`kernels.py`, or when a package of that name is installed. So a backend's modules get an
`__import__` of their own, which gives such a sibling a private name. It also serves an import
that comes late, inside a method. A sibling whose name nobody else has keeps it, so the caller's
own `import kernels` gives the same module.
"""

import ast
import builtins
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_folders: dict[Path, "_Folder"] = {}


def import_file(path: Path, libraries: Collection[str]) -> ModuleType:
    """The module of a resolved path. No file beside it stands in for one of the `libraries`."""
    name = _private_name("backend", path)
    if name not in sys.modules:
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
        if path.parent not in _folders:
            _folders[path.parent] = _Folder(path.parent)
        folder = _folders[path.parent]
        folder.libraries |= {*libraries, path.stem}
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        loader = folder.adopt(spec).loader
        assert loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class _Folder:
    """A folder with backend files, and what each imported name means to the code in it."""

    def __init__(self, path: Path) -> None:
        self.path, self.package = path, _private_name("folder", path)
        self.libraries = set(sys.stdlib_module_names)  # names that mean what is installed
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._meanings: dict[str, str] = {}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=lambda name: getattr(importlib, name)
        )
        package = ModuleSpec(self.package, None, is_package=True)
        package.submodule_search_locations = [str(path)]
        sys.modules[self.package] = importlib.util.module_from_spec(package)
        if str(path) not in sys.path:
            sys.path.append(str(path))  # for a child process, which finds a sibling by its name

    def adopt(self, spec: ModuleSpec) -> ModuleSpec:
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(spec.name, spec.loader.path, self)
        return spec

    def holds(self, name: str) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self.path)])

    def is_named_after_library(self, spec: ModuleSpec) -> bool:
        listed = spec.name in self.libraries or spec.name.partition("_")[0] == "opspec"
        if _installed(spec.name) is None:
            return listed and _imports_own_name(spec)
        return listed or _imports_own_name(spec)

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        full = self._full_name(name)
        module = builtins.__import__(full, globals, locals, fromlist or ())
        if full != name and not fromlist:  # `import a.b` binds `a`
            return sys.modules[self._full_name(name.partition(".")[0])]
        return self._importlib if module is importlib else module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        if name.startswith("."):
            name = importlib.util.resolve_name(name, package)
        return importlib.import_module(self._full_name(name))

    def _full_name(self, name: str) -> str:
        top, dot, rest = name.partition(".")
        if top not in self._meanings:
            self._meanings[top] = self._meaning(top)
        return self._meanings[top] + dot + rest

    def _meaning(self, name: str) -> str:
        ours, loaded = self.holds(name), getattr(sys.modules.get(name), "__spec__", None)
        # As in Python, a folder with no __init__.py yields to an installed package.
        if not ours or self.is_named_after_library(ours) or (not ours.origin and _installed(name)):
            self._refuse_another_backends(name, loaded or PathFinder.find_spec(name))
            return name
        if name in sys.modules:
            free = loaded is not None and _places(loaded) == _places(ours)
        else:
            rivals = [_installed(name), *(folder.holds(name) for folder in _folders.values())]
            # A folder with no __init__.py would merge with that of a backend which loads later.
            free = bool(ours.origin) and all(_places(x) == _places(ours) for x in rivals if x)
        return name if free else f"{self.package}.{name}"

    def _refuse_another_backends(self, name: str, found: ModuleSpec | None) -> None:
        """As when two backends each put a subfolder of their own on `sys.path`."""
        others = [path for path in _folders if path != self.path]
        if not (found and found.origin and _is_within(found.origin, others)):
            return
        below = [entry for entry in sys.path if self.path in Path(entry).resolve().parents]
        ours = PathFinder.find_spec(name, below)
        if ours and ours.origin and _places(ours) != _places(found):
            raise ImportError(
                f"{name!r} could mean {ours.origin} or another backend's {found.origin}; put each "
                "beside its backend's file, or run each backend in a process of its own",
                name=name,
            )


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: _Folder) -> None:
        super().__init__(name, path)
        self.folder = folder

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.folder.builtins
        super().exec_module(module)


class _Finder:
    """Whoever imports, this passes over a file named after a library, and adopts the siblings."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        for folder in _folders.values():
            if top == folder.package:
                spec = PathFinder.find_spec(name, path)
                return spec and folder.adopt(spec)
            if not (ours := folder.holds(top)):
                continue
            if path is None and folder.is_named_after_library(ours):
                if spec := _installed(name):
                    return spec
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and _is_within(spec.origin, _places(ours)):
                return folder.adopt(spec)
        return None


def _installed(name: str) -> ModuleSpec | None:
    """What Python would find under a top-level name, but for the backends' folders."""
    entries = [entry for entry in sys.path if Path(entry).resolve() not in _folders]
    finders = (finder for finder in sys.meta_path if finder is not _Finder)
    specs = (
        finder.find_spec(name, entries if finder is PathFinder else None) for finder in finders
    )
    return next((spec for spec in specs if spec and not _is_in_a_folder(spec)), None)


def _is_in_a_folder(spec: ModuleSpec) -> bool:
    """A test runner's finder searches all of `sys.path` by itself."""
    return any(place.parent in _folders for place in _places(spec))


def _places(spec: ModuleSpec) -> list[Path]:
    """A package's folders, or a module's file."""
    places: Iterable[str | None] = spec.submodule_search_locations or [spec.origin]
    return [Path(place).resolve() for place in places if place]


def _is_within(file: str, places: Iterable[Path]) -> bool:
    return any(map(Path(file).resolve().is_relative_to, places))


def _imports_own_name(spec: ModuleSpec) -> bool:
    """An `mlx.py` that imports `mlx` means the library."""
    if spec.submodule_search_locations or not isinstance(spec.loader, SourceFileLoader):
        return False
    names: list[str] = []
    for node in ast.walk(ast.parse(Path(spec.loader.path).read_bytes(), spec.loader.path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return any(name.partition(".")[0] == spec.name for name in names)


def _private_name(kind: str, path: Path) -> str:
    return f"opspec_{kind}_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
