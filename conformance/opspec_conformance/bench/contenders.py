"""Who is timed, and one forward and backward pass of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import opspec
from opspec.ops import OPS
from opspec.runtime.trees import leaves
from opspec.spec.dtypes import Array
from opspec_conformance.bench.problems import Workload
from opspec_conformance.bench.timing import Step


@dataclass(frozen=True)
class Contender:
    label: str
    framework: str
    backend: str
    mode: str | None = None  # a graph mode, or None for eager
    device: str = "cpu"
    tf32: bool = False

    @property
    def is_native(self) -> bool:
        return self.backend.endswith("-native")

    def load(self) -> opspec.Ops:
        return opspec.load(self.backend, device=self.device, tf32=self.tf32)


_STOCK_TORCH = "opspec_torch.native.peer:InPlacePeer"
CONTENDERS = (
    Contender("torch", "torch", _STOCK_TORCH),
    Contender("torch.compile", "torch", _STOCK_TORCH, "inductor"),
    Contender("torch-native", "torch", "torch-native"),
    Contender("paddle", "paddle", "paddle-raw"),
    Contender("paddle-native", "paddle", "paddle-native"),
    Contender("jax.jit", "jax", "jax-raw", "jit"),
    Contender("jax-native", "jax", "jax-native", "jit"),
)


FRAMEWORKS = tuple(dict.fromkeys(contender.framework for contender in CONTENDERS))


def available(
    frameworks: Sequence[str], inductor: bool, device: str = "cpu", tf32: bool = False
) -> tuple[list[Contender], list[str]]:
    """The contenders of these frameworks, and why any framework cannot take part."""
    field, missing = [], []
    for framework in frameworks:
        try:
            opspec.load(f"{framework}-native", device=device)
        except opspec.BackendError as error:
            missing.append(str(error))
            continue
        field += [
            replace(c, device=device, tf32=tf32) for c in CONTENDERS if c.framework == framework
        ]
    return [c for c in field if inductor or c.mode != "inductor"], missing


def make_arrays(problem: Workload) -> list[Array | None]:
    """The incoming gradient, then the inputs. Per-channel values are positive, as variances."""
    rng = np.random.default_rng(0)
    return [
        None
        if shape is None
        else (rng.random if len(shape) == 1 else rng.standard_normal)(shape, np.float32)
        for shape in (problem.output_shape, *problem.shapes)
    ]


def _stock(backend: Any, name: str) -> Any:
    def norm_and_activation(
        *tensors: Any, activation: str, activation_param: float, **attrs: Any
    ) -> Any:
        y = backend.batch_norm(*tensors, unbiased=backend.framework != "paddle", **attrs)[0]
        return getattr(backend, activation)(y, slope=activation_param)

    return norm_and_activation if name == "inplace_abn" else getattr(backend, name)


def make_step(contender: Contender, problem: Workload, arrays: Sequence[Array | None]) -> Step:
    """Compiles and runs the step once. Raises `Unsupported` if the framework lacks the op."""
    ops, op, attrs = contender.load(), OPS[problem.op], problem.attrs
    if contender.is_native and op.name in ops.backend.borrowed:
        raise opspec.Unsupported(f"{op.name} has no native kernel on this device")
    if contender.backend == "paddle-raw" and op.name == "batch_norm":
        attrs["unbiased"] = False  # the only variance that Paddle stores
    if (contender.framework, op.name, problem.layout) == ("torch", "pad", "NHWC"):
        # torch pads only trailing axes, so its users hold such images as channels-last NCHW.
        arrays = [None if array is None else np.moveaxis(array, -1, 1) for array in arrays]
        attrs["widths"] = tuple(attrs["widths"][axis] for axis in (0, 3, 1, 2))
    grad, *tensors = (None if array is None else ops.from_numpy(array) for array in arrays)
    count = sum(tensor is not None for tensor in tensors[: len(op.differentiable)])
    inputs, constants = tuple(tensors[:count]), tensors[count:]
    # Our time includes the spec's argument checks, as users pay for them. A stock op's does not.
    method = getattr(ops, op.name) if contender.is_native else _stock(ops.backend, op.name)
    vjp = ops.backend.vjp

    def forward(*inputs: Any) -> Any:
        result = method(*inputs, *constants, **attrs)
        return result[0] if isinstance(result, tuple) else result

    if contender.framework == "jax":
        # Returning y keeps XLA from dropping the forward pass, which it computes only once.
        both = ops.compile(lambda xs, g: (forward(*xs), vjp(forward, xs, g)), contender.mode)

        def step() -> object:
            arrays = leaves(both(inputs, grad))
            return [a.block_until_ready() for a in arrays] if contender.device == "cpu" else arrays
    else:
        function = ops.compile(forward, contender.mode) if contender.mode else forward

        def step() -> object:
            return vjp(function, inputs, grad)

    step()
    return step
