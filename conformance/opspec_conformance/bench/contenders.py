"""Who is timed, and one forward and backward pass of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import opspec
from opspec.ops import OPS
from opspec.spec.dtypes import Array
from opspec_conformance.bench.problems import Workload
from opspec_conformance.bench.timing import Step


@dataclass(frozen=True)
class Contender:
    label: str
    framework: str
    is_native: bool = False
    compiled: bool = False
    device: str = "cpu"
    tf32: bool = False

    @property
    def backend(self) -> str:
        name = self.framework
        return f"{name}-native" if self.is_native else f"opspec_{name}.native.peer:Peer"

    def load(self) -> opspec.Ops:
        return opspec.load(self.backend, device=self.device, tf32=self.tf32)


CONTENDERS = (
    Contender("torch", "torch"),
    Contender("torch.compile", "torch", compiled=True),
    Contender("torch-native", "torch", is_native=True),
    Contender("paddle", "paddle"),
    Contender("paddle-native", "paddle", is_native=True),
    Contender("jax.jit", "jax", compiled=True),
    Contender("jax-native", "jax", is_native=True, compiled=True),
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
    return [c for c in field if inductor or c.label != "torch.compile"], missing


def make_arrays(problem: Workload) -> list[Array | None]:
    """The incoming gradient, then the inputs. Per-channel values are positive, as variances."""
    rng = np.random.default_rng(0)
    return [
        None
        if shape is None
        else (rng.random if len(shape) == 1 else rng.standard_normal)(shape, np.float32)
        for shape in (problem.output_shape, *problem.shapes)
    ]


class Entrant:
    """A contender, loaded: its ops, and beside them its framework's own."""

    def __init__(self, contender: Contender) -> None:
        self.contender, self.ops = contender, contender.load()
        self.stock = replace(contender, is_native=False).load()
        self.peer: Any = self.stock.backend

    def layout_for(self, layout: str) -> str:
        """torch's users hold NHWC images as NCHW, in the channels-last memory format."""
        return "NCHW" if self.contender.framework == "torch" else layout

    def tensor(self, array: Array, layout: str, is_image: bool = True) -> Any:
        if array.ndim == 4 and self.layout_for(layout) != layout:
            last = array if is_image else np.ascontiguousarray(np.moveaxis(array, 1, -1))
            array = np.moveaxis(last, -1, 1)
        return self.ops.from_numpy(array)

    def op(self, problem: Workload) -> Callable[..., Any]:
        """The op as a function of its tensors. Ours pays for the spec's checks, as users do."""
        problem = replace(problem, layout=self.layout_for(problem.layout))
        if self.contender.is_native:
            return partial(getattr(self.ops, problem.op), **problem.keywords)
        attrs = problem.attrs
        if problem.op not in ("batch_norm", "inplace_abn"):
            return partial(getattr(self.peer, problem.op), **attrs)
        slope = attrs.pop("activation", None) and attrs.pop("activation_param")
        attrs["unbiased"] = self.contender.framework != "paddle"  # which stores no other variance
        norm, activate = partial(self.peer.batch_norm, **attrs), self.peer.leaky_relu
        return (lambda *tensors: (activate(norm(*tensors)[0], slope=slope),)) if slope else norm


def make_step(contender: Contender, problem: Workload, arrays: Sequence[Array | None]) -> Step:
    """Compiles and runs the step once. Raises `Unsupported` if the framework lacks the op."""
    entrant, op = Entrant(contender), OPS[problem.op]
    if contender.is_native and op.name in entrant.ops.backend.borrowed:
        raise opspec.Unsupported(f"{op.name} has no native kernel on this device")
    grad, *tensors = (
        None if array is None else entrant.tensor(array, problem.layout, is_image=slot < 2)
        for slot, array in enumerate(arrays)
    )
    count = sum(tensor is not None for tensor in tensors[: len(op.differentiable)])
    method, constants = entrant.op(problem), tensors[count:]

    def first_output(*inputs: Any) -> Any:
        return method(*inputs, *constants)[0]

    forward = first_output if op.state else lambda *inputs: method(*inputs, *constants)
    step: Step = entrant.peer.gradient_step(forward, tensors[:count], grad, contender.compiled)
    step()
    return step
