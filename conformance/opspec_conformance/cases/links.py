"""The ops that stand before and after a case's own in a chain, each fitted to what it is fed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opspec.ops import OPS
from opspec.spec.chain import Chain, Stage, checked_stage
from opspec.spec.layout import channel_axis, image_shape
from opspec.spec.op import Attrs, Shape, TensorInfo

OWN = "*"  # in a chain, the case's own op
# In place of a shape, these say which tensor an input is.
_FED, _START, _FED_BEFORE = "the last result", "the chain's input", "the last stage's input"


class Link(NamedTuple):
    op: str
    # By input. The first one is fed by the stage before, unless it is named here.
    inputs: dict[str, Shape | str]
    attrs: Attrs


Fit = Callable[[Shape, str], Link]  # given the shape that it is fed, and the layout


def _pad(rows: Shape, columns: Shape, channels: Shape = (0, 0), **attrs: object) -> Fit:
    def fit(shape: Shape, layout: str) -> Link:
        widths = image_shape((0, 0), channels, (rows, columns), layout)
        return Link("pad", {}, {"widths": widths, **attrs})

    return fit


def _norm(op: str = "batch_norm", inputs: slice = slice(1, None), **attrs: object) -> Fit:
    def fit(shape: Shape, layout: str) -> Link:
        channels = (shape[channel_axis(len(shape), layout)],)
        shapes: dict[str, Shape | str] = dict.fromkeys(OPS[op].inputs[inputs], channels)
        return Link(op, shapes, {"layout": layout, **attrs})

    return fit


def _conv(shape: Shape, layout: str) -> Link:
    c = shape[channel_axis(len(shape), layout)]
    return Link("conv2d", {"weight": (c, c, 3, 2), "bias": (c,)}, {"padding": 1, "layout": layout})


def _pool(op: str, **attrs: object) -> Fit:
    return lambda shape, layout: Link(op, {}, {"kernel": 3, "stride": 2, "layout": layout, **attrs})


def _plain(op: str, **attrs: object) -> Fit:
    return lambda shape, layout: Link(op, {}, attrs)


LINKS: dict[str, Fit] = {
    "pad": _pad((1, 2), (3, 0)),
    "endpad": _pad((0, 1), (0, 1)),
    "evenpad": _pad((1, 1), (2, 2)),
    "valuepad": _pad((2, 0), (1, 2), value=3.0),
    "reflectpad": _pad((2, 1), (0, 1), mode="reflect"),
    "crop": _pad((-1, 2), (1, -2)),
    "channelpad": _pad((0, 1), (1, 0), channels=(1, 0)),
    # A large eps, so that folding which forgets it shows in every dtype.
    "evalnorm": _norm(training=False, eps=0.5),
    "barenorm": _norm(inputs=slice(3, None), training=False),
    "trainnorm": _norm(training=True, momentum=0.3),
    "abn": _norm("inplace_abn", training=False, eps=0.5, activation_param=0.3),
    "conv": _conv,
    "maxpool": _pool("max_pool2d", padding=1),
    "avgpool": _pool("avg_pool2d", padding=1, count_include_pad=False),
    "relu": _plain("relu"),
    "hswish": _plain("hswish"),
    "sigmoid": _plain("sigmoid"),
    "leaky": _plain("leaky_relu", slope=0.3),
    "elu": _plain("elu", alpha=0.3),
    "residual": lambda shape, _: Link("add", {"y": shape}, {}),
    "onto": lambda shape, _: Link("add", {"x": shape, "y": _FED}, {}),
    "skip": lambda shape, _: Link("add", {"y": _START}, {}),
    "fork": lambda shape, _: Link("add", {"y": _FED_BEFORE}, {}),
}


def chained(
    names: Sequence[str], op: str, own: dict[str, TensorInfo], attrs: Attrs
) -> tuple[Chain, dict[str, TensorInfo]]:
    """The chain of these links around one call of `op`, and its inputs. Raises `SpecError`."""
    first, *others = own
    infos, fed = {"x": own[first]}, ["x"]
    stages: list[Stage] = []
    for name in names:
        link = (
            Link(op, {key: own[key].shape for key in others}, attrs)
            if name == OWN
            else LINKS[name](infos[fed[-1]].shape, attrs.get("layout", "NCHW"))
        )
        spec = OPS[link.op]
        result = link.op if link.op not in fed else f"{link.op}_{len(stages)}"
        given: dict[str, str] = {}
        for key, source in ({spec.inputs[0]: _FED} | link.inputs).items():
            if isinstance(source, str):
                given[key] = {_FED: fed[-1], _START: "x", _FED_BEFORE: fed[-2:][0]}[source]
            else:
                given[key] = f"{result}_{key}"
                infos[given[key]] = (
                    own[key] if name == OWN else TensorInfo(source, own[first].dtype)
                )
        stages.append(
            checked_stage(result, spec, [*map(given.get, spec.inputs)], link.attrs, infos)
        )
        fed.append(result)
    chain = Chain(stages)
    return chain, {name: infos[name] for name in chain.inputs}
