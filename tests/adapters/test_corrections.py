"""Each named correction is still needed: the stock op misses a call that the adapter gets right."""

import platform
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import opspec
import support
from opspec.adapter_kit.bindings import corrections_in
from support.commands import OPSPEC, run
from support.missed_models import HUGE_GELU
from support.one_call import conforms

FRAMEWORKS = ("torch", "paddle", "jax")


TABLES = support.modules("missed_")
MISSED = {f: {k: v for one in TABLES for k, v in one.MISSED.get(f, {}).items()} for f in FRAMEWORKS}
REFUSED = {f: {name for one in TABLES for name in one.REFUSED.get(f, ())} for f in FRAMEWORKS}

# The stock op corrupts its process on these cases, so they run in the workers of a command.
CORRUPTING = {"torch": {"pointwise_samples_first": "conv2d/float32/attrs/pointwise-halving*"}}
# These corrupt it by a race between threads, so no run is sure to fail.
IMAGE, ROW = np.arange(70).reshape(2, 7, 5, 1) % 9.0, [[[[1, 3]]]]
SKIPPING = {"stride": (3, 1), "padding": 1, "layout": "NHWC"}
RACING = {
    "torch": {
        "one_row_samples_first": conforms("conv2d", IMAGE, ROW, **SKIPPING),
        "transposed_conv_spreads_first": conforms(
            "conv_transpose2d", IMAGE, ROW, [2], output_padding=(2, 0), **SKIPPING
        ),
    }
}


# The stock op misses these only with oneDNN's AVX-512 kernels.
AVX512 = {"torch": {"gelu_without_overflow": HUGE_GELU}}


@contextmanager
def functions_run():
    seen = set()
    sys.setprofile(lambda frame, *_: seen.add(frame.f_code))
    try:
        yield seen
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_correction_has_a_call(framework):
    tested = {x for table in (MISSED, CORRUPTING, RACING, AVX512) for x in table.get(framework, ())}
    assert set(corrections_in(f"opspec_{framework}.ops")) == tested


@pytest.mark.parametrize(("framework", "name"), [(f, n) for f in FRAMEWORKS for n in MISSED[f]])
def test_the_stock_op_misses_what_the_correction_gets(framework, name):
    passes, raw = MISSED[framework][name], opspec.load(f"{framework}-raw").backend
    if name in REFUSED[framework]:
        with pytest.raises(opspec.Unsupported) as refusal:
            passes(raw)
        assert refusal.value.__cause__, "a gap in the -raw backend shows nothing of the stock op"
    else:
        assert not passes(raw)
    adapter = opspec.load(framework).backend  # a new one, which JAX traces anew
    with functions_run() as seen:
        assert passes(adapter)
    assert corrections_in(f"opspec_{framework}.ops")[name].__code__ in seen


@pytest.mark.parametrize("name", AVX512["torch"])
def test_the_adapter_gets_what_the_widest_stock_kernels_miss(name):
    passes = AVX512["torch"][name]
    with functions_run() as seen:
        assert passes(opspec.load("torch").backend)
    assert corrections_in("opspec_torch.ops")[name].__code__ in seen
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        assert not passes(opspec.load("torch-raw").backend)


@pytest.mark.parametrize("name", RACING["torch"])
def test_the_adapter_avoids_what_races_in_the_stock_op(name):
    with functions_run() as seen:
        assert RACING["torch"][name](opspec.load("torch").backend)
    assert corrections_in("opspec_torch.ops")[name].__code__ in seen


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fault is in AVX2 kernels")
@pytest.mark.parametrize("cases", CORRUPTING["torch"].values(), ids=CORRUPTING["torch"])
def test_the_adapter_avoids_what_corrupts_the_stock_op(cases):
    check = ("env", "ONEDNN_MAX_CPU_ISA=AVX2", *OPSPEC, "check", "--case", cases, "--timeout", "30")
    assert run("torch", program=check).returncode == 0
    assert run("torch-raw", program=check).returncode == 1
