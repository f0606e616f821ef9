"""`opspec doctor`"""

import platform
from importlib import metadata

from opspec_conformance.cli.common import console, plain


def doctor() -> None:
    """Show which backends load here, with their versions, devices and kernels."""
    from concurrent.futures import ThreadPoolExecutor

    from opspec.runtime.loading import registered

    console.print(
        f"opspec {metadata.version('opspec')} on Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}"
    )
    names = [name for name in sorted(registered()) if not name.endswith("-raw")]
    with ThreadPoolExecutor(2) as pool:
        for name, status in zip(names, pool.map(_status, names), strict=True):
            console.print(plain(f"{name:14} {status}"))


def _status(name: str) -> str:
    """Each backend loads in a worker, so that one which crashes is reported too."""
    from opspec import BackendError
    from opspec_conformance.workers.target import Target
    from opspec_conformance.workers.worker import Limits, Worker

    try:
        with Worker(Target(name), Limits()) as worker:
            profile = worker.start()
    except BackendError as error:
        return f"unavailable: {error}"
    return "; ".join(f"{key} {value}" for key, value in profile.environment.items())
