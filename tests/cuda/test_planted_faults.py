"""The emulator can fail. native/cuda/CMakeLists.txt plants each fault in a copy of a header."""

import sys

import pytest

from support.cuda import BACKENDS, PATHS, calls_on, emulated, environment, run
from support.native import assert_conforms, results

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, opspec
from support.cuda import calls_on
from support.native import assert_conforms, results
for path in sys.argv[2:]:
    for dtype in ("float16", "float32"):
        for call in calls_on(path, dtype):
            assert_conforms(results(opspec.load(sys.argv[1]), *call), *call)
"""


def sanitized(target, order, *paths):
    return run(sys.executable, "-c", SCRIPT, f"{BACKENDS}:{order}", *paths, env=environment(target))


@pytest.mark.parametrize("order", ["Forward", "Shuffled"])
def test_a_removed_barrier_gives_a_wrong_result(order):
    call = next(calls_on("norm-planar-chunks", "float32"))
    with pytest.raises(AssertionError, match="of its bound"):
        assert_conforms(results(emulated(order, "no_barrier"), *call), *call)


def test_threads_that_leave_before_a_barrier_are_an_error():
    call = next(calls_on("norm-interleaved-singles", "float32"))
    with pytest.raises(RuntimeError, match="a barrier was not reached by every thread"):
        results(emulated("Forward", "early_exit"), *call)


def test_a_read_past_the_end_is_caught_though_it_changes_no_result():
    done = sanitized("overread", "Forward", "pad-planes")
    assert done.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in done.stdout
    assert "READ of size" in done.stdout


def test_a_misaligned_pack_is_caught():
    done = sanitized("misaligned", "Unaligned", "hswish-tail")
    assert done.returncode != 0
    assert "misaligned address" in done.stdout


@pytest.mark.parametrize("order", ["Forward", "Unaligned"])
def test_the_real_kernels_pass_the_same_check_on_every_path(order):
    done = sanitized("sanitized", order, *PATHS)
    assert done.returncode == 0, done.stdout
