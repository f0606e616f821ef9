"""ResNet as a list of op calls, under torchvision's names, and the function that runs it."""

from collections import defaultdict
from typing import Any, NamedTuple

from opspec import Ops
from opspec.ops import OPS
from opspec.spec.dtypes import Array
from opspec.spec.op import Attrs, Op, Shape, describe
from opspec_conformance.resnet.settings import Settings

Tensors = dict[str, Any]

_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class Layer(NamedTuple):
    """One op call. Its tensors are its sources, then its parameters, then its statistics."""

    name: str
    op: str
    sources: tuple[str, ...]
    parameters: tuple[str, ...]
    statistics: tuple[str, ...]
    attrs: Attrs

    def attributes(self, training: bool) -> Attrs:
        return {**self.attrs, "training": training} if self.statistics else self.attrs


class Checked(NamedTuple):
    """A layer's call once the op's rules have been applied. An absent input's info is None."""

    op: Op
    infos: tuple[Any, ...]
    attrs: Attrs


def tap_name(layer: str, port: int | str) -> str:
    """Names the gradient at a layer's numbered source, or at its output "y"."""
    return f"{layer}:{port}"


def split_name(name: str) -> tuple[str, str]:
    """A parameter's or a statistic's layer, and its name within the layer."""
    layer, _, tensor = name.rpartition(".")
    return layer, tensor


class Network:
    """ResNet v1.5. The "all-ops" variant brings in pad, hswish and inplace_abn."""

    def __init__(self, settings: Settings) -> None:
        depth, width = settings.depth, settings.width
        self.layers: list[Layer] = []
        self.parameters: dict[str, Shape] = {}
        self.statistics: dict[str, Shape] = {}
        self._channels = {"images": 3}
        self._all_ops = settings.variant == "all-ops"

        x = self._norm("bn1", self._conv("conv1", "images", width, 7, stride=2))
        x = self._activation("", x)
        x = self._add("maxpool", "max_pool2d", x, kernel=3, stride=2, padding=1)
        for stage, count in enumerate(_BLOCKS[depth]):
            for index in range(count):
                stride = 2 if stage and not index else 1
                x = self._block(
                    f"layer{stage + 1}.{index}.", x, width << stage, stride, depth >= 50
                )
        x = self._add("avgpool", "global_avg_pool2d", x)
        shapes = {"weight": (settings.classes, self._channels[x]), "bias": (settings.classes,)}
        self._add("fc", "linear", x, parameters=shapes)
        self._add("loss", "cross_entropy", "fc", "labels")

        # For each layer, the taps of the layers that read it.
        self.readers: dict[str, list[str]] = defaultdict(list)
        for layer in self.layers:
            for port, source in enumerate(layer.sources):
                self.readers[source].append(tap_name(layer.name, port))
        self.readers = dict(self.readers)

    def _add(
        self,
        name: str,
        op: str,
        *sources: str,
        parameters: dict[str, Shape] | None = None,
        statistics: dict[str, Shape] | None = None,
        **attrs: Any,
    ) -> str:
        learnt = {f"{name}.{key}": shape for key, shape in (parameters or {}).items()}
        tracked = {f"{name}.{key}": shape for key, shape in (statistics or {}).items()}
        self.layers.append(Layer(name, op, sources, tuple(learnt), tuple(tracked), attrs))
        self.parameters |= learnt
        self.statistics |= tracked
        self._channels[name] = parameters["weight"][0] if parameters else self._channels[sources[0]]
        return name

    def _conv(self, name: str, x: str, channels: int, kernel: int, stride: int = 1) -> str:
        padding = kernel // 2
        if self._all_ops and padding and stride > 1:
            widths = ((0, 0), (0, 0), (padding, padding), (padding, padding))
            mode = "reflect" if x == "images" else "constant"
            x, padding = self._add(f"{name}.pad", "pad", x, widths=widths, mode=mode), 0
        shapes = {"weight": (channels, self._channels[x], kernel, kernel)}
        return self._add(name, "conv2d", x, parameters=shapes, stride=stride, padding=padding)

    def _norm(self, name: str, x: str, op: str = "batch_norm") -> str:
        shape = (self._channels[x],)
        parameters = {"weight": shape, "bias": shape}
        statistics = {"running_mean": shape, "running_var": shape}
        return self._add(name, op, x, parameters=parameters, statistics=statistics)

    def _activation(self, prefix: str, x: str, number: int | str = "") -> str:
        op = "hswish" if self._all_ops else "relu"
        return self._add(f"{prefix}{op}{number}", op, x)

    def _block(self, prefix: str, x: str, width: int, stride: int, bottleneck: bool) -> str:
        if bottleneck:
            convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        else:
            convs = [(width, 3, stride), (width, 3, 1)]
        y = x
        for number, conv in enumerate(convs, 1):
            y, norm = self._conv(f"{prefix}conv{number}", y, *conv), f"{prefix}bn{number}"
            if number == len(convs):
                y = self._norm(norm, y)
            elif self._all_ops:
                y = self._norm(norm, y, "inplace_abn")
            else:
                y = self._activation(prefix, self._norm(norm, y), number)
        if stride > 1 or self._channels[x] != self._channels[y]:
            x = self._conv(f"{prefix}downsample.0", x, self._channels[y], 1, stride)
            x = self._norm(f"{prefix}downsample.1", x)
        return self._activation(prefix, self._add(f"{prefix}add", "add", y, x), len(convs))

    def layer(self, name: str) -> Layer:
        return next(layer for layer in self.layers if layer.name == name)

    def checked(self, arrays: dict[str, Array], training: bool) -> dict[str, Checked]:
        """Each layer's call, given the images, labels, parameters and statistics."""
        infos = {name: describe(array) for name, array in arrays.items()}
        calls = {}
        for layer in self.layers:
            op, names = OPS[layer.op], (*layer.sources, *layer.parameters, *layer.statistics)
            given, attrs = op.arguments(*map(infos.get, names), **layer.attributes(training))
            call = calls[layer.name] = Checked(op, given, op.check(*given, **attrs))
            infos[layer.name] = op.results(given, call.attrs)["y"]
        return calls

    def tap_shapes(self, calls: dict[str, Checked]) -> dict[str, Shape]:
        """A tap at each floating source of each layer, and at each output that is read twice."""
        taps = {}
        for layer in self.layers:
            op, infos, attrs = calls[layer.name]
            for port, source in enumerate(layer.sources):
                if source != "labels":
                    taps[tap_name(layer.name, port)] = infos[port].shape
            if len(self.readers.get(layer.name, ())) > 1:
                taps[tap_name(layer.name, "y")] = op.shape(*infos, **attrs)
        return taps


def forward(
    ops: Ops,
    layers: list[Layer],
    given: Tensors,
    training: bool,
    checked: dict[str, Checked] | None = None,
) -> tuple[Tensors, Tensors]:
    """Each layer's output and the new statistics.

    `given` holds the images, labels, parameters and statistics. It may also hold taps: zeros that
    are subtracted from an activation, so that their gradient is the activation's, negated. (Paddle
    cannot add bfloat16 on the CPU.) A tap also keeps its layer from overwriting the activation.
    With `checked`, no rule is applied again: a compiler that traces Python would spend half of its
    time on them.
    """
    outputs, flowing, statistics = {}, dict(given), {}
    for layer in layers:
        tensors = []
        for port, source in enumerate(layer.sources):
            tensor, tap = flowing[source], given.get(tap_name(layer.name, port))
            tensors.append(tensor if tap is None else tensor - tap)
        tensors += [given[name] for name in layer.parameters + layer.statistics]
        if checked is None:
            y = getattr(ops, layer.op)(*tensors, **layer.attributes(training))
        else:
            op, infos, attrs = checked[layer.name]
            y = ops._run(op, tensors + [None] * (len(infos) - len(tensors)), attrs, infos)
        if layer.statistics:
            y, statistics[layer.statistics[0]], statistics[layer.statistics[1]] = y
        outputs[layer.name], tap = y, given.get(tap_name(layer.name, "y"))
        flowing[layer.name] = y if tap is None else y - tap
    return outputs, statistics
