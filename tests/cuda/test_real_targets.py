"""What nvcc makes of the kernels."""

import re

import pytest

from support.cuda import BUILD, build

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def archive():
    done = build("opspec_cuda")
    if reason := re.search("Skipping the CUDA kernels: (nvcc was not found.*)", done.stdout):
        pytest.skip(reason[1])
    assert done.returncode == 0, done.stdout
    return (BUILD / "targets" / "libopspec_cuda.a").read_bytes().decode("latin-1")


@pytest.fixture(scope="module")
def kernels(archive):
    """Each kernel's PTX by its mangled name."""
    return dict(re.findall(r"\.entry (\w+)(.*?)(?=\.entry |\0)", archive, re.DOTALL))


def test_three_chips_and_ptx_are_built_without_spills(archive):
    assert set(re.findall(r"-arch (sm_\d+)", archive)) == {"sm_75", "sm_80", "sm_90"}
    assert ".target sm_75" in archive


def test_a_spill_fails_the_build(archive):
    done = build("spilling")
    assert done.returncode != 0
    assert "Registers are spilled" in done.stdout


def test_no_kernel_uses_atomics(kernels):
    assert kernels
    assert not [name for name, ptx in kernels.items() if re.search(r"\b(atom|red)\.", ptx)]


def test_packed_kernels_move_16_bytes_at_a_time(kernels):
    packed = [
        name for name in kernels if re.search("hswish_kernel|(Id|If|half|float16)Li[248]E", name)
    ]
    # In four dtypes: hswish, two each for pad and pool, and four for the norms in two layouts.
    assert len(packed) == 4 * (1 + 2 + 2 + 4 * 2)
    wide = r"\.global(\.nc)?\.(v4\.[fub]32|v2\.[fub]64)"
    for name in packed:
        assert re.search("ld" + wide, kernels[name]), name
        assert re.search("st" + wide, kernels[name]) or re.search("moments|sums", name), name
