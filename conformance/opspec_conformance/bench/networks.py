"""The models whose whole training steps are timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from opspec_conformance.bench.problems import Image, Workload, convolution, pooling

CLASSES = 1000
# MobileNetV3-Large's blocks: the kernel, the inner and outer channels, and the stride.
_INVERTED_BLOCKS = (
    *((3, 16, 16, 1), (3, 64, 24, 2), (3, 72, 24, 1), (5, 72, 40, 2), (5, 120, 40, 1)),
    *((5, 120, 40, 1), (3, 240, 80, 2), (3, 200, 80, 1), (3, 184, 80, 1), (3, 184, 80, 1)),
    *((3, 480, 112, 1), (3, 672, 112, 1), (5, 672, 160, 2), (5, 960, 160, 1), (5, 960, 160, 1)),
)


class Sum(NamedTuple):
    """Two branches on one input, added."""

    main: "Layers"
    shortcut: "Layers"


class Relu:
    """It has no native kernel, so every contender runs its framework's own."""


Layers = list[Workload | Sum | Relu]


def workloads(layers: Layers) -> Iterator[Workload]:
    for layer in layers:
        if isinstance(layer, Sum):
            yield from workloads(layer.main + layer.shortcut)
        elif isinstance(layer, Workload):
            yield layer


def output_image(layers: Layers) -> Image:
    *_, last = workloads(layers)
    n, c, h, w = last.output_shape
    return n, c, h, w


def _unit(
    image: Image, out: int | None, kernel: int, stride: int = 1, then: str | None = None
) -> Layers:
    """A convolution, batch norm, and perhaps an activation."""
    conv = convolution(*image, out=out, kernel=kernel, stride=stride)
    image = output_image([conv])
    unit: Layers = [conv, Workload("batch_norm", image, options={"training": True})]
    return [*unit, Relu() if then == "relu" else Workload(then, image)] if then else unit


def mobilenet(image: Image) -> Layers:
    """MobileNetV3-Large, with hswish throughout and no squeeze-and-excitation."""
    layers = _unit(image, 16, 3, 2, "hswish")
    for kernel, inner, outer, stride in _INVERTED_BLOCKS:
        image = output_image(layers)
        block = _unit(image, inner, 1, then="hswish") if inner != image[1] else []
        block += _unit(output_image(layers + block), None, kernel, stride, "hswish")
        block += _unit(output_image(block), outer, 1)
        layers += [Sum(block, [])] if output_image(block) == image else block
    return layers + _unit(output_image(layers), 960, 1, then="hswish")


def resnet50(image: Image) -> Layers:
    layers = _unit(image, 64, 7, 2, "relu")
    layers.append(pooling(*output_image(layers)))
    for stage, count in enumerate((3, 4, 6, 3)):
        for index in range(count):
            image, width, stride = (
                output_image(layers),
                64 << stage,
                2 if stage and not index else 1,
            )
            block = _unit(image, width, 1, then="relu")
            block += _unit(output_image(block), width, 3, stride, "relu")
            block += _unit(output_image(block), 4 * width, 1)
            layers += [Sum(block, [] if index else _unit(image, 4 * width, 1, stride)), Relu()]
    return layers


@dataclass(frozen=True)
class Training:
    """Forward, a linear classifier's loss, backward and an update by SGD with momentum."""

    name: str
    model: Callable[[Image], Layers]
    nchw: Image
    layout: str = "NCHW"

    @property
    def label(self) -> str:
        return f"step {self.name} {'x'.join(map(str, self.nchw))}"

    @property
    def layers(self) -> Layers:
        """Each in NCHW, whatever the step's layout."""
        return self.model(self.nchw)


STEPS = [
    Training("MobileNet", mobilenet, (8, 3, 160, 160)),
    Training("ResNet-50", resnet50, (8, 3, 160, 160)),
]
