"""Kernel calls as data: their attributes, their outputs and what their gradients need.

Every framework's glue is driven by this, so it names no op. Shapes may be symbolic here; the
compiled module works them out again, and refuses a call that disagrees.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Pair = tuple[int, int]
Spec = tuple[tuple[Any, ...], str]  # a shape, with None for an unknown size, and a dtype name

MAX_INPUTS, MAX_OUTPUTS = 6, 4
DTYPES = (None, "float16", "bfloat16", "float32", "float64", "uint8", "int32")  # as OpspecDtype
DIFFERENTIABLE = ("hswish", "pad", "max_pool2d", "conv2d", "norm")
NO_SECOND_DERIVATIVE = (
    "opspec's native kernels have first derivatives in reverse mode only; for forward mode or "
    "higher orders, use the backend without -native"
)
_PAD_MODES = ("constant", "reflect", "edge", "wrap")
_NORM_KINDS = (None, "identity", "leaky_relu", "elu")


class Launch(NamedTuple):
    """A kernel and its attributes, in the order that native/common/signature.cpp reads them."""

    kernel: str
    ints: tuple[int, ...] = ()
    floats: tuple[float, ...] = ()
    skip: int = 0  # bit i: the gradient in output i is not wanted

    def step(self, kernel: str, skip: int = 0) -> "Launch":
        """Another kernel of the same op."""
        return Launch(kernel, self.ints, self.floats, skip)


HSWISH = Launch("hswish")


def pad(widths: Sequence[Pair], mode: str, value: float) -> Launch:
    amounts = [amount for pair in widths for amount in pair]
    return Launch("pad", (_PAD_MODES.index(mode), *amounts), (float(value),))


def _window(stride: Pair, padding: Sequence[Pair], dilation: Pair, layout: str) -> tuple[int, ...]:
    return (int(layout == "NHWC"), *stride, *dilation, *padding[0], *padding[1])


def max_pool2d(shape: Sequence[Any], kernel: Pair, ceil_mode: bool, **window: Any) -> Launch:
    size = shape[1:3] if window["layout"] == "NHWC" else shape[2:]
    return Launch("max_pool2d", (*_window(**window), *kernel, int(ceil_mode), *size))


def conv2d(groups: int, **window: Any) -> Launch:
    return Launch("conv2d", (*_window(**window), groups))


def norm(
    *,
    training: bool,
    momentum: float,
    eps: float,
    layout: str,
    unbiased: bool = True,
    activation: str | None = None,
    activation_param: float = 1.0,
) -> Launch:
    """batch_norm, or with an activation inplace_abn."""
    ints = (int(layout == "NHWC"), _NORM_KINDS.index(activation), int(training), int(unbiased))
    return Launch("norm", ints, (float(eps), float(momentum), float(activation_param)))


def of_op(name: str, shape: Sequence[Any], attrs: dict[str, Any]) -> Launch:
    """The forward call of one of the six ops, for an `x` of this shape."""
    if name == "max_pool2d":
        return max_pool2d(shape, **attrs)
    if name in ("batch_norm", "inplace_abn"):
        return norm(**attrs)
    return HSWISH if name == "hswish" else pad(**attrs) if name == "pad" else conv2d(**attrs)


def keeps_output(call: Launch) -> bool:
    """Whether backward reads y in place of x, so that y may overwrite x."""
    return call.kernel == "norm" and call.ints[1] != 0


def backward(call: Launch, wanted: Sequence[bool]) -> Launch:
    """The call that takes (grad, *kept) to the gradients of the first three inputs at most."""
    x, weight, bias = (*wanted, False, False)[:3]
    skip = (not x) + 2 * (not weight) + 4 * (not bias)
    return Launch(call.kernel + "_grad", call.ints, call.floats, skip)


def kept(call: Launch, inputs: Sequence[T], outputs: Sequence[T]) -> tuple[T, ...]:
    """What a forward call keeps for backward."""
    if call.kernel == "norm":
        return (outputs[0] if keeps_output(call) else inputs[0], inputs[1], inputs[2], outputs[3])
    if call.kernel == "max_pool2d":
        return (outputs[1],)
    return tuple(inputs[:2]) if call.kernel in ("hswish", "conv2d") else ()


def output_specs(call: Launch, inputs: Sequence[Spec | None]) -> tuple[Spec | None, ...]:
    """The shape and dtype of each output, None where it is absent."""
    first = inputs[0]
    assert first is not None
    if call.kernel.startswith("hswish"):
        return (first if call.kernel == "hswish" else inputs[1],)
    if call.kernel.startswith("pad"):
        return (_padded(call, first),)
    if call.kernel.startswith("max_pool2d"):
        return _pooled(call, first)
    if call.kernel.startswith("conv2d"):
        return _convolved(call, inputs)
    return _normalised(call, first, inputs)


def _unless_skipped(call: Launch, *specs: Spec | None) -> tuple[Spec | None, ...]:
    return tuple(None if call.skip >> slot & 1 else spec for slot, spec in enumerate(specs))


def _padded(call: Launch, x: Spec) -> Spec:
    sign = 1 if call.kernel == "pad" else -1
    growth = [call.ints[1 + 2 * axis] + call.ints[2 + 2 * axis] for axis in range(len(x[0]))]
    sizes = zip(x[0], growth, strict=True)
    return tuple(None if size is None else size + sign * more for size, more in sizes), x[1]


def _image(call: Launch, batch: Any, channels: Any, size: Sequence[Any]) -> tuple[Any, ...]:
    return (batch, *size, channels) if call.ints[0] else (batch, channels, *size)


def _windows(
    call: Launch, shape: Sequence[Any], kernel: Sequence[int], ceil_mode: int
) -> list[Any]:
    counts = []
    for axis, size in enumerate(shape[1:3] if call.ints[0] else shape[2:]):
        stride, dilation = call.ints[1 + axis], call.ints[3 + axis]
        before, after = call.ints[5 + 2 * axis], call.ints[6 + 2 * axis]
        slack = size + before + after - dilation * (kernel[axis] - 1) - 1
        count = (slack + ceil_mode * (stride - 1)) // stride + 1
        counts.append(count - 1 if ceil_mode and (count - 1) * stride >= size + before else count)
    return counts


def _pooled(call: Launch, given: Spec) -> tuple[Spec, ...]:
    shape, dtype = given
    batch, channels = shape[0], shape[3 if call.ints[0] else 1]
    if call.kernel == "max_pool2d_grad":
        return ((_image(call, batch, channels, call.ints[12:]), dtype),)
    pooled = _image(call, batch, channels, _windows(call, shape, call.ints[9:11], call.ints[11]))
    return (pooled, dtype), (pooled, "uint8" if call.ints[9] * call.ints[10] <= 256 else "int32")


def _convolved(call: Launch, inputs: Sequence[Any]) -> tuple[Spec | None, ...]:
    if call.kernel == "conv2d_grad":
        _, x, weight = inputs[:3]
        return _unless_skipped(call, x, weight, (weight[0][:1], weight[1]))
    (shape, dtype), (filters, _) = inputs[:2]
    return ((_image(call, shape[0], filters[0], _windows(call, shape, filters[2:], 0)), dtype),)


def _normalised(call: Launch, x: Spec, inputs: Sequence[Spec | None]) -> tuple[Spec | None, ...]:
    def table(rows: int) -> Spec:
        return (rows, x[0][-1 if call.ints[0] else 1]), "float64" if x[
            1
        ] == "float64" else "float32"

    if call.kernel == "norm":
        return (x, *(inputs[3:5] if call.ints[2] else (None, None)), table(2))
    if call.kernel == "norm_moments":
        return (table(3),)
    if call.kernel == "norm_grad_apply":
        return (inputs[1],)
    dx, *parameters = _unless_skipped(call, *inputs[1:4])
    return (dx if call.kernel == "norm_grad" else table(2), *parameters)
