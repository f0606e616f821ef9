"""The CUDA emulator's builds, and calls aimed at each path of the CUDA kernels."""

import functools
import os
import subprocess
from pathlib import Path

import numpy as np
from filelock import FileLock

import opspec
from opspec.ops import OPS
from opspec.spec.dtypes import round_to
from opspec.spec.op import TensorInfo

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("OPSPEC_CUDA_BUILD", ROOT / "build" / "cuda"))
BACKENDS = ROOT / "native" / "cuda" / "emulator" / "backend.py"
CUDA_OPS = ("hswish", "pad", "max_pool2d", "batch_norm", "inplace_abn")


def run(*command, env=None):
    """The finished process, with both streams in `stdout`."""
    return subprocess.run(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
        cwd=ROOT,
        timeout=1500,
    )


def build(target):
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD / "build.lock"):
        configured = run("cmake", "-S", ROOT / "native" / "cuda", "-B", BUILD)
        assert configured.returncode == 0, configured.stdout
        done = run("cmake", "--build", BUILD, "--target", target, "-j", os.cpu_count())
    done.stdout = configured.stdout + done.stdout
    return done


@functools.cache
def library(target="emulated"):
    done = build(target)
    assert done.returncode == 0, done.stdout
    return BUILD / f"{target}.so"


def emulated(order="Forward", target="emulated"):
    """The ops of one of the classes in BACKENDS."""
    os.environ["OPSPEC_EMULATOR"] = str(library(target))
    try:
        return opspec.load(f"{BACKENDS}:{order}")
    finally:
        del os.environ["OPSPEC_EMULATOR"]


def environment(target):
    """What makes another process use that emulator, with the sanitizers' runtime if it needs it."""
    variables = {"OPSPEC_EMULATOR": str(library(target)), "PYTHONPATH": str(ROOT / "tests")}
    linked = [line.split() for line in run("ldd", library(target)).stdout.splitlines()]
    runtimes = [words[2] for words in linked if words[0].startswith(("libasan", "libstdc++"))]
    if len(runtimes) == 2:
        variables |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    return variables


def _norms(shape, layout="NCHW", training=True):
    shapes = [shape, *[(shape[-1 if layout == "NHWC" else 1],)] * 4]
    attrs = {"training": training, "layout": layout}
    activation = ("leaky_relu", "elu", "identity")[sum(shape) % 3]
    return [
        ("batch_norm", shapes, attrs),
        ("inplace_abn", shapes, attrs | {"activation": activation, "activation_param": 0.5}),
    ]


def _pools(n, c, h, w, **attrs):
    return [
        ("max_pool2d", [(n, c, h, w)], attrs),
        ("max_pool2d", [(n, h, w, c)], attrs | {"layout": "NHWC"}),
    ]


def _pads(shape, widths):
    modes = ("constant", "reflect", "edge", "wrap")
    return [("pad", [shape], {"widths": widths, "mode": mode, "value": 1.5}) for mode in modes]


# By the path that they reach. The emulator's grids go round after 16,384 items.
PATHS = {
    "hswish-tail": [("hswish", [(size,)], {}) for size in (0, 1, 7, 8, 2055)],
    "hswish-grid-stride": [("hswish", [(140_003,)], {})],
    "pad-planes": _pads((3, 3, 5, 6), ((0, 0), (0, 0), (1, 2), (3, 0))),
    "pad-packs": _pads((2, 5, 6, 16), ((0, 0), (2, 1), (0, 3), (0, 0))),
    "pad-every-axis-past-its-size": _pads((1, 2, 3, 4), ((2, 1), (5, 3), (0, 7), (9, 8))),
    "pad-crop": _pads((9, 4, 8), ((-2, 1), (3, -1), (0, 0)))[:1],
    "pad-grid-stride": _pads((130, 131), ((1, 2), (2, 1))),
    "pool-overlapping": _pools(3, 24, 9, 11, kernel=3, stride=2, padding=1),
    "pool-dilated": _pools(1, 8, 12, 15, kernel=(2, 4), stride=(3, 2), dilation=(3, 2), padding=1),
    "pool-wide-index": _pools(2, 8, 19, 18, kernel=(17, 16), stride=1),
    "pool-grid-stride": _pools(1, 1, 135, 131, kernel=2, stride=1),
    "norm-planar-packs": _norms((5, 3, 8, 9)) + _norms((7, 37, 8)),
    "norm-planar-singles": _norms((5, 3, 7, 7)) + _norms((9, 70, 3)),
    "norm-planar-chunks": _norms((3, 2, 12_000)) + _norms((3, 2, 2_001)),
    "norm-interleaved-packs": _norms((2, 5, 7, 72), "NHWC") + _norms((3, 2056)),
    "norm-interleaved-singles": _norms((2, 5, 7, 35), "NHWC") + _norms((2, 301)),
    "norm-interleaved-chunks": _norms((700, 64)) + _norms((5000, 8)) + _norms((2900, 33)),
    "norm-eval": _norms((5, 3, 8, 9), training=False) + _norms((9, 16), training=False),
    "norm-empty": _norms((0, 8, 4, 4), training=False) + _norms((2, 3, 0), training=False),
}


def calls_on(path, dtype):
    """Each call's op, inputs, attributes in their one form and incoming gradient."""
    rng = np.random.default_rng(0)
    for name, shapes, given in PATHS[path]:
        op, infos = OPS[name], [TensorInfo(shape, dtype) for shape in shapes]
        attrs = op.check(*infos, **op.arguments(*infos, **given)[1])
        values = [2 * rng.standard_normal(shape) + 0.5 for shape in shapes]
        if name == "max_pool2d":
            values[0] = np.round(values[0])  # for ties
        values[4:] = map(np.abs, values[4:])
        grad = round_to(rng.standard_normal(op.shape(*infos, **attrs)), dtype)
        yield name, [round_to(value, dtype) for value in values], attrs, grad
