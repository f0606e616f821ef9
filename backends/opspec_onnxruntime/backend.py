"""Each op as the ONNX node that a model would hold, with nothing corrected."""

from typing import Any

import numpy as np
import onnxruntime

from opspec import Backend, Unsupported
from opspec.spec.dtypes import FLOATS, Array, round_to
from opspec_onnxruntime.graph import OPSET, Graph, attribute
from opspec_onnxruntime.normalisation import normalise, wide_type
from opspec_onnxruntime.provider import Provider

Pair = tuple[int, int]
Normalised = tuple[Array, Array | None, Array | None]

_ACTIVATIONS = {"leaky_relu": "LeakyRelu", "elu": "Elu"}


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    dtypes = FLOATS
    framework = "numpy"
    _provider = Provider()

    def use_device(self, device: str) -> None:
        self._provider, self.device = Provider.named(device, "tf32" in self.accuracy), device

    def environment(self) -> dict[str, str]:
        return {
            "onnxruntime": onnxruntime.__version__,
            "opset": str(OPSET),
            "provider": self._provider.name,
            "providers": ", ".join(onnxruntime.get_available_providers()),
        }

    def add(self, x: Array, y: Array) -> Array:
        graph = Graph()
        return self._result(graph, graph.node("Add", graph.input(x), graph.input(y)), x)

    def relu(self, x: Array) -> Array:
        return self._node("Relu", x)

    def leaky_relu(self, x: Array, *, slope: float) -> Array:
        return self._node("LeakyRelu", x, alpha=attribute(slope, x))

    def elu(self, x: Array, *, alpha: float) -> Array:
        return self._node("Elu", x, alpha=attribute(alpha, x))

    def hswish(self, x: Array) -> Array:
        return self._node("HardSwish", x)

    def sigmoid(self, x: Array) -> Array:
        return self._node("Sigmoid", x)

    def tanh(self, x: Array) -> Array:
        return self._node("Tanh", x)

    def gelu(self, x: Array, *, approximate: str) -> Array:
        return self._node("Gelu", x, approximate=approximate)

    def hardsigmoid(self, x: Array, *, slope: float, offset: float) -> Array:
        return self._node("HardSigmoid", x, alpha=attribute(slope, x), beta=attribute(offset, x))

    def silu(self, x: Array) -> Array:
        """The two nodes that exporters write, which onnxruntime may fuse."""
        graph = Graph()
        fed = graph.input(x)
        return self._result(graph, graph.node("Mul", fed, graph.node("Sigmoid", fed)), x)

    def embedding(self, indices: Array, weight: Array, *, padding_index: int | None) -> Array:
        graph = Graph()
        inputs = graph.constant(weight), graph.input(indices.astype(np.int64))
        return self._result(graph, graph.node("Gather", *inputs), weight)

    def concat(self, *xs: Array, axis: int) -> Array:
        graph = Graph()
        return self._result(graph, graph.node("Concat", *map(graph.input, xs), axis=axis), xs[0])

    def softmax(self, x: Array, *, axis: int) -> Array:
        return self._node("Softmax", x, axis=axis)

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        graph = Graph()
        inputs = graph.input(logits), graph.input(labels.astype(np.int64))
        return self._result(graph, graph.node("SoftmaxCrossEntropyLoss", *inputs), logits)

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        y = self._node("Gemm", x.reshape(-1, x.shape[-1]), weight, bias, transB=1)
        return y.reshape(*x.shape[:-1], len(weight))

    def reshape(self, x: Array, *, shape: tuple[int, ...]) -> Array:
        return self._node("Reshape", x, np.array(shape, np.int64), allowzero=1)

    def pad(self, x: Array, *, widths: tuple[Pair, ...], mode: str, value: float) -> Array:
        if x.ndim == 0:
            raise Unsupported("onnxruntime pads no scalar")
        pads, fill = np.array(widths, np.int64).T.ravel(), round_to(np.array(value), x.dtype.name)
        return self._node("Pad", x, pads, fill, mode=mode)

    def conv2d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        *,
        groups: int,
        layout: str,
        **window: Any,
    ) -> Array:
        y = self._node("Conv", _to_nchw(x, layout), weight, bias, group=groups, **_window(**window))
        return _from_nchw(y, layout)

    def max_pool2d(self, x: Array, *, ceil_mode: bool, **attrs: Any) -> Array:
        return self._pool("MaxPool", x, {"ceil_mode": int(ceil_mode)}, **attrs)

    def avg_pool2d(
        self, x: Array, *, ceil_mode: bool, count_include_pad: bool, **attrs: Any
    ) -> Array:
        flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
        return self._pool("AveragePool", x, flags, **attrs)

    def global_avg_pool2d(self, x: Array, *, layout: str) -> Array:
        return self._node("GlobalAveragePool", _to_nchw(x, layout))[:, :, 0, 0]

    def batch_norm(
        self,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        mean: Array | None,
        variance: Array | None,
        *,
        layout: str,
        **attrs: Any,
    ) -> Normalised:
        graph, x = Graph(), _to_nchw(x, layout)
        inputs = graph.input(x), *map(graph.constant, _scale_and_shift(x, weight, bias))
        running = [] if mean is None or variance is None else [mean, variance]
        y, updated = normalise(graph, x, inputs, running, **attrs)
        result, *new = self._provider.run(graph, {y: x.dtype} | updated)
        mean, variance = new or (mean, variance)
        return _from_nchw(result, layout), mean, variance

    def inplace_abn(
        self,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        mean: Array | None,
        variance: Array | None,
        *,
        activation: str,
        activation_param: float,
        layout: str,
        **attrs: Any,
    ) -> Normalised:
        """ONNX has no such node. This is several, in a type wide enough to round only once."""
        graph, x, wide = Graph(), _to_nchw(x, layout), wide_type(x)
        scale, shift = (graph.constant(v.astype(wide)) for v in _scale_and_shift(x, weight, bias))
        if weight is not None:
            eps = graph.constant(np.array(attrs["eps"], wide))
            scale = graph.node("Add", graph.node("Abs", scale), eps)
        inputs = graph.cast(graph.input(x), x.dtype, wide), scale, shift
        running = [] if mean is None or variance is None else [mean, variance]
        if not attrs["training"]:
            running = [one.astype(wide) for one in running]
        y, updated = normalise(graph, x, inputs, running, unbiased=True, **attrs)
        if activation in _ACTIVATIONS:
            y = graph.node(_ACTIVATIONS[activation], y, alpha=attribute(activation_param, x))
        result, *new = self._provider.run(graph, {graph.cast(y, wide, x.dtype): x.dtype} | updated)
        mean, variance = new or (mean, variance)
        return _from_nchw(result, layout), mean, variance

    def _pool(
        self,
        op_type: str,
        x: Array,
        flags: dict[str, int],
        kernel: Pair,
        layout: str,
        **window: Any,
    ) -> Array:
        if any(max(pair) >= size for pair, size in zip(window["padding"], kernel, strict=True)):
            raise Unsupported("onnxruntime takes only padding smaller than the kernel")
        attributes = flags | _window(**window)
        y = self._node(op_type, _to_nchw(x, layout), kernel_shape=kernel, **attributes)
        return _from_nchw(y, layout)

    def _node(self, op_type: str, x: Array, *constants: Array | None, **attributes: Any) -> Array:
        graph = Graph()
        y = graph.node(op_type, graph.input(x), *map(graph.constant, constants), **attributes)
        return self._result(graph, y, x)

    def _result(self, graph: Graph, y: str, like: Array) -> Array:
        return self._provider.run(graph, {y: like.dtype})[0]


def _scale_and_shift(x: Array, weight: Array | None, bias: Array | None) -> list[Array]:
    """ONNX needs both, in one type."""
    types = {one.dtype for one in (weight, bias) if one is not None} or {x.dtype}
    dtype = types.pop() if len(types) == 1 else wide_type(x)
    return [
        np.full(x.shape[1], neutral, dtype) if given is None else given.astype(dtype)
        for given, neutral in ((weight, 1), (bias, 0))
    ]


def _window(stride: Pair, padding: tuple[Pair, Pair], dilation: Pair = (1, 1)) -> dict[str, Any]:
    (top, bottom), (left, right) = padding
    return {"strides": stride, "dilations": dilation, "pads": (top, left, bottom, right)}


def _to_nchw(x: Array, layout: str) -> Array:
    return x if layout == "NCHW" else np.moveaxis(x, -1, 1)


def _from_nchw(y: Array, layout: str) -> Array:
    return y if layout == "NCHW" else np.moveaxis(y, 1, -1)
