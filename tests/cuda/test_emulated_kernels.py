"""What the conformance suite cannot aim at: each path of the kernels, and how they are launched."""

import ctypes
import mmap

import numpy as np
import pytest

from opspec.spec.dtypes import FLOATS, summing_dtype
from opspec_native import calls
from support.cuda import PATHS, calls_on, emulated
from support.native import assert_conforms, results

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("path", PATHS)
def test_each_path_conforms_with_the_same_bits_in_every_thread_order(path, dtype):
    for call in calls_on(path, dtype):
        first = results(emulated("Forward"), *call)
        assert_conforms(first, *call)
        assert_conforms(results(emulated("Unaligned"), *call), *call)
        for order in ("Reverse", "Shuffled"):
            for name, found in results(emulated(order), *call).items():
                assert found.tobytes() == first[name].tobytes(), (order, name)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("path", ["norm-planar-packs", "norm-interleaved-singles"])
def test_split_steps_on_unequal_shards_equal_the_joined_batch(path, dtype):
    run, summed = emulated("Shuffled").backend.run, summing_dtype(dtype)
    for name, (x, weight, bias, *_), attrs, grad in calls_on(path, dtype):
        train, shards = calls.norm(**attrs), np.split(x, [0, 1])
        moments = [run(train.step("norm_moments"), [shard])[0] for shard in shards]
        assert not moments[0].any()
        counts, means, spreads = np.array(moments, np.float64).transpose(1, 0, 2)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (spreads + counts * (means - mean) ** 2).sum(0) / count
        given = [weight, bias, mean.astype(summed), variance.astype(summed)]
        forward = [run(calls.norm(**attrs | {"training": False}), [s, *given]) for s in shards]
        operands = [
            [part, y if name == "inplace_abn" else shard, weight, bias, stats]
            for part, shard, (y, _, _, stats) in zip(
                np.split(grad, [0, 1]), shards, forward, strict=True
            )
        ]
        sums = sum(run(train.step("norm_grad_sums"), own)[0] for own in operands)
        averages = (sums / count).astype(summed)
        dx = [run(train.step("norm_grad_apply"), [*own, averages])[0] for own in operands]
        sign = np.where(weight < 0, -1, 1) if name == "inplace_abn" else 1
        found = {
            "y": np.concatenate([outputs[0] for outputs in forward]),
            "grad_x": np.concatenate(dx),
            "grad_weight": (sums[1] * sign).astype(x.dtype),
            "grad_bias": sums[0].astype(x.dtype),
        }
        assert_conforms(found, name, [x, weight, bias, None, None], attrs, grad)


def test_a_merge_of_more_chunks_than_a_block_usually_takes():
    x, grad = np.random.default_rng(0).standard_normal((2, 17_000, 33), np.float32)
    attrs = {"training": True, "momentum": 0.1, "eps": 1e-5, "unbiased": True, "layout": "NCHW"}
    call = ("batch_norm", [x + 3, None, None, None, None], attrs, grad)
    assert_conforms(results(emulated("Shuffled"), *call), *call)


def test_reads_past_2_to_the_32_elements(monkeypatch):
    side = 70_000
    # Untouched pages take no memory. Linux calls the last flag MAP_NORESERVE.
    pages = mmap.mmap(-1, 2 * side**2, mmap.MAP_PRIVATE | 0x4000)
    x = np.frombuffer(pages, np.float16).reshape(1, 1, side, side)
    x[..., -2:, -2:] = [[1, 2], [4, 3]]
    ops = emulated()
    monkeypatch.setattr(ops.backend, "copies", False)
    crop = (2 - side, 0)
    assert ops.pad(x, ((0, 0), (0, 0), crop, crop)).tolist() == [[[[1, 2], [4, 3]]]]
    assert ops.max_pool2d(x, 2, stride=side - 2).tolist() == [[[[0, 0], [0, 4]]]]


def test_the_callers_device_is_restored_after_a_launch_and_after_an_error():
    ops, x = emulated(), np.ones(3, np.float32)
    ops.hswish(x)
    assert ops.backend.library.emulator_current_device() == 0
    ops.backend.stream = 1  # the other device's
    with pytest.raises(RuntimeError, match="hswish: CUDA failed while launching a kernel: invalid"):
        ops.hswish(x)
    assert ops.backend.library.emulator_current_device() == 0


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("hswish", {}),
        ("pad", {"widths": [(0, 0)] * 3 + [(1, 1)]}),
        ("max_pool2d", {"kernel": 2}),
        ("batch_norm", {"training": False}),
        ("inplace_abn", {"training": False}),
    ],
)
def test_a_call_on_an_empty_tensor_launches_something_for_xla_to_capture(name, attrs, monkeypatch):
    ops, launches = emulated(), []
    run, count = ops.backend.run, ops.backend.library.emulator_launches

    def counted(*arguments, **options):
        before, outputs = count(), run(*arguments, **options)
        launches.append(count() - before)
        return outputs

    monkeypatch.setattr(ops.backend, "run", counted)
    state = [np.ones(3, np.float32)] * (4 if "training" in attrs else 0)
    inputs = [np.ones((0, 3, 4, 4), np.float32), *state]
    y = getattr(ops, name)(*inputs, **attrs)
    ops.gradients(name, y[0] if state else y, *inputs, **attrs)
    assert len(launches) >= 2
    assert all(launches)


def test_a_gpu_that_cannot_load_the_kernels_is_told_from_one_that_can():
    library = emulated().backend.library
    library.emulator_obstacle.restype = ctypes.c_char_p
    assert library.emulator_obstacle(1) == b""
    assert library.emulator_obstacle(2).endswith(b"loading the kernels: no kernel image")
    assert library.emulator_current_device() == 0


def test_a_device_that_does_not_exist_is_an_error():
    ops = emulated()
    ops.backend.device_index = 7
    with pytest.raises(RuntimeError, match="selecting the tensors' device: invalid device"):
        ops.hswish(np.ones(3, np.float32))


def test_pad_refuses_more_axes_than_a_launch_holds():
    def shift(rank):
        return emulated().pad(np.ones((1,) * rank, np.float32), [(-1, 1)] * rank, value=5)

    assert shift(32).item() == 5
    with pytest.raises(ValueError, match="at most 32 axes"):
        shift(33)
