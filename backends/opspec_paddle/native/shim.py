"""Builds, caches and loads the operators that put native kernels in a static Program."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import paddle
from filelock import FileLock

import opspec_native
from opspec_native.library import native
from opspec_paddle.native import second_derivative

_SOURCE = Path(__file__).with_suffix(".cpp")
_HEADER = Path(opspec_native.__file__).parent / "include" / "opspec_abi.h"


def cache_directory() -> Path:
    if chosen := os.environ.get("OPSPEC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opspec"


def build() -> Path:
    """The library for this Paddle and this source, compiled now if no process has done so."""
    identity = f"{paddle.version.commit} {paddle.is_compiled_with_cuda()} {platform.machine()}"
    digest = hashlib.sha256(_SOURCE.read_bytes() + _HEADER.read_bytes() + identity.encode())
    library = cache_directory() / f"paddle-{paddle.__version__}-{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            _compile(partial)
            partial.replace(library)
    return library


def _compile(output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"paddle-native needs a C++ compiler the first time that it runs in a static Program, "
            f"and {compiler[0]!r} was not found. Install GCC or Clang, or set CXX"
        )
    headers = Path(paddle.sysconfig.get_include())
    includes = [headers, headers / "third_party", _HEADER.parent, sysconfig.get_path("include")]
    command = [*compiler, "-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fvisibility=hidden"]
    if paddle.is_compiled_with_cuda():
        from paddle.utils.cpp_extension.extension_utils import find_cuda_includes

        command.append("-DPADDLE_WITH_CUDA")
        includes += find_cuda_includes()
    # The loader matches these by name to the libraries that Paddle has already loaded.
    libraries = [f"-L{headers.parent / 'base'}", "-l:libpaddle.so"]
    command += [f"-I{path}" for path in includes] + [str(_SOURCE), "-o", str(output), *libraries]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(
            f"the Paddle shim did not compile:\n{shlex.join(command)}\n{done.stderr[-4000:]}"
        )


@functools.cache
def load() -> None:
    """Register the operators. A saved program that holds them needs this before it is loaded."""
    path = str(build())
    ctypes.CDLL(path).opspec_connect(ctypes.c_void_p(native.api_address()))
    paddle.base.core.load_op_meta_info_and_register_op(path)
    second_derivative.forbid()
