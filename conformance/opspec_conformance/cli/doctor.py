"""`opspec doctor`"""

import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from importlib.util import find_spec

from opspec_conformance.cli.common import console, plain


def doctor() -> None:
    """Show which backends load here, with their versions and devices, and why others do not."""
    from concurrent.futures import ThreadPoolExecutor

    from opspec.runtime.loading import registered

    console.print(f"opspec {metadata.version('opspec')} on {_system()}")
    names = [name for name in sorted(registered()) if not name.endswith("-raw")]
    with ThreadPoolExecutor(2) as pool:
        for name, status in zip(names, pool.map(_status, names), strict=True):
            console.print(plain(f"{name:14} {status}"))


def extras_without_wheels(
    requirements: Iterable[str], environment: Mapping[str, str] | None = None
) -> set[str]:
    """The extras that `opspec[all]` leaves out, by the markers of opspec's own requirements."""
    from packaging.requirements import Requirement

    return {
        extra
        for requirement in map(Requirement, requirements)
        if requirement.name == "opspec"
        and requirement.marker
        and 'extra == "all"' in str(requirement.marker)
        and not requirement.marker.evaluate({**(environment or {}), "extra": "all"})
        for extra in requirement.extras
    }


def _system() -> str:
    return f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"


def _status(name: str) -> str:
    """Each backend loads in a worker, so that one which crashes is reported too."""
    from opspec import BackendError
    from opspec_conformance.workers.target import Target
    from opspec_conformance.workers.worker import Limits, Worker

    library = name.removesuffix("-native")  # which is also the name of its extra
    left_out = extras_without_wheels(metadata.requires("opspec") or ())
    if library in left_out and find_spec(library) is None:
        return (
            f"unavailable: {library} is not installed. opspec[all] leaves it out, as it had no "
            f"wheel for {_system()} when this opspec was released"
        )
    try:
        with Worker(Target(name), Limits()) as worker:
            profile = worker.start()
    except BackendError as error:
        return f"unavailable: {error}"
    return "; ".join(f"{key} {value}" for key, value in profile.environment.items())
