"""What is timed: float32 calls with the shapes of real layers."""

import math
from dataclasses import dataclass, field
from typing import Any

from opspec.ops import OPS
from opspec.spec.op import Attrs, Shape, TensorInfo

LAYOUTS = ("NCHW", "NHWC")
Image = tuple[int, int, int, int]  # batch, channels, height and width


@dataclass(frozen=True)
class Workload:
    op: str
    nchw: Image
    layout: str = "NCHW"
    note: str = ""
    filters: Shape = ()
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.nchw))} {self.note}".strip()

    @property
    def shapes(self) -> list[Shape | None]:
        n, c, h, w = self.nchw
        x = (n, h, w, c) if self.layout == "NHWC" else self.nchw
        if self.op == "conv2d":
            return [x, self.filters, None]
        return [x, *[(c,)] * (len(OPS[self.op].inputs) - 1)]

    @property
    def _infos(self) -> list[TensorInfo | None]:
        return [None if shape is None else TensorInfo(shape, "float32") for shape in self.shapes]

    @property
    def keywords(self) -> Attrs:
        """The attributes as a user writes them."""
        options = dict(self.options)
        if self.op == "pad":
            options["widths"] = [(1, 1) if axis in "HW" else (0, 0) for axis in self.layout]
        elif self.op != "hswish":
            options["layout"] = self.layout
        return options

    @property
    def attrs(self) -> Attrs:
        op = OPS[self.op]
        return op.check(*self._infos, **op.arguments(*self._infos, **self.keywords)[1])

    @property
    def output_shape(self) -> Shape:
        return OPS[self.op].shape(*self._infos, **self.attrs)

    @property
    def least_bytes(self) -> int:
        """Reading x and the gradient, writing y and dx, and rereading what backward needs."""
        rereads = self.op not in ("pad", "max_pool2d")
        return 4 * ((2 + rereads) * math.prod(self.nchw) + 2 * math.prod(self.output_shape))

    @property
    def flops(self) -> int:
        return 6 * math.prod(self.output_shape) * math.prod(self.filters[1:]) if self.filters else 0


def pooling(*nchw: Any) -> Workload:
    options = {"kernel": 3, "stride": 2, "padding": 1}
    return Workload("max_pool2d", nchw, note="3x3/2", options=options)


def _memory_bound(*nchw: Any) -> list[Workload]:
    return [
        Workload("hswish", nchw),
        Workload("batch_norm", nchw, options={"training": True}),
        Workload("inplace_abn", nchw, options={"training": True}),
        pooling(*nchw),
        Workload("pad", nchw, note="reflect", options={"mode": "reflect"}),
    ]


def convolution(*nchw: Any, out: int | None, kernel: int, stride: int = 1) -> Workload:
    """With no `out`, depthwise."""
    groups = nchw[1] if out is None else 1
    note = f"{'depthwise' if out is None else f'to {out}'} {kernel}x{kernel}/{stride}"
    filters = (out or groups, nchw[1] // groups, kernel, kernel)
    options = {"stride": stride, "padding": kernel // 2, "groups": groups}
    return Workload("conv2d", nchw, note=note, filters=filters, options=options)


SUITES = {
    "core": [*_memory_bound(8, 64, 112, 112), convolution(8, 64, 56, 56, out=64, kernel=3)],
    "small": [*_memory_bound(8, 16, 32, 32), convolution(8, 16, 32, 32, out=16, kernel=3)],
    "middle": [*_memory_bound(16, 96, 56, 56), convolution(16, 96, 28, 28, out=96, kernel=3)],
    "resnet": [
        *_memory_bound(32, 1024, 14, 14)[1:3],
        convolution(8, 256, 56, 56, out=64, kernel=1),
        convolution(8, 128, 56, 56, out=128, kernel=3, stride=2),
        convolution(8, 512, 7, 7, out=512, kernel=3),
    ],
    "mobilenet": [
        *_memory_bound(32, 240, 28, 28)[:2],
        convolution(8, 32, 112, 112, out=None, kernel=3),
        convolution(8, 144, 56, 56, out=None, kernel=3, stride=2),
        convolution(32, 480, 14, 14, out=None, kernel=5),
    ],
    "odd": [*_memory_bound(7, 61, 113, 109), convolution(7, 61, 57, 55, out=67, kernel=3)],
    "large": [*_memory_bound(80, 64, 112, 112), convolution(80, 64, 56, 56, out=64, kernel=3)],
}
