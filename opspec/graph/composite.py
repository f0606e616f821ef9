"""A graph as one op, whose inner values nobody sees. Its bound is propagated."""

from collections.abc import Mapping, Sequence
from typing import Any

from opspec.errors import SpecError
from opspec.graph.propagate import propagated_errors
from opspec.graph.replay import Graph, Replay
from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.inputs import Input, Role
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import Precision


class Graphed(Op):
    """An op whose values, gradients and bounds all come from `graph`."""

    sums_terms = True

    def graph(
        self, dtype: str | None, arrays: Sequence[Any], attrs: Attrs
    ) -> tuple[Symbol, Sequence[Symbol | None]]:
        """The result and the inputs of a call in `dtype`, which is None if only values matter."""
        raise NotImplementedError

    def _graph(
        self, dtype: str | None, grad: Array | None, arrays: Sequence[Any], attrs: Attrs
    ) -> tuple[Graph, list[Symbol | None]]:
        result, leaves = self.graph(dtype, arrays, attrs)
        given = {leaf: x for leaf, x in zip(leaves, arrays, strict=True) if leaf is not None}
        named = dict(zip(self.inputs, leaves, strict=True))
        return Graph([result], given, [grad]), [named[name] for name in self.differentiable]

    def forward(self, /, *arrays: Any, **attrs: Any) -> Array:
        return Replay(self._graph(None, None, arrays, attrs)[0]).run().results[0]

    def backward(self, grad: Array, /, *arrays: Any, **attrs: Any) -> tuple[Any, ...]:
        graph, leaves = self._graph(None, grad, arrays, attrs)
        gradients = Replay(graph).run().gradients
        return tuple(leaf and gradients[leaf] for leaf in leaves)

    def forward_error(self, p: Precision, y: Array, /, *arrays: Any, **attrs: Any) -> Array:
        graph, _ = self._graph(p.dtype, None, arrays, attrs)
        return propagated_errors(graph, p.accuracy)[1].results[0]

    def backward_error(self, p: Precision, grad: Array, /, *arrays: Any, **attrs: Any) -> Any:
        graph, leaves = self._graph(p.dtype, grad, arrays, attrs)
        errors = propagated_errors(graph, p.accuracy)[1].gradients
        return tuple(leaf and errors[leaf] for leaf in leaves)


class Composite(Graphed):
    """What `result` computes from `inputs`, at their own shapes and dtypes."""

    def __init__(self, name: str, result: Symbol, inputs: Mapping[str, Symbol]) -> None:
        self.result, self.leaves = result, tuple(inputs.values())
        if not inputs or len(set(self.leaves)) < len(inputs):
            raise SpecError(f"{name}: it needs an input, and each input needs a symbol of its own")
        for x in in_order([result], set(self.leaves).__contains__):
            if x.op is None and x.array is None and x not in self.leaves:
                raise SpecError(f"{name}: its result depends on {x}, which is none of its inputs")
        takes = tuple(
            Input(key, repr(x), Role.ACTIVATION if x.dtype in FLOATS else Role.INDEX)
            for key, x in inputs.items()
        )
        rules = {"inputs": "each input has the shape and dtype that the graph was built for"}
        vars(self).update(name=name, takes=takes, rules=rules)
        super().__init__()

    def graph(self, *_: Any) -> tuple[Symbol, Sequence[Symbol]]:
        return self.result, self.leaves

    def arguments(self, *tensors: Any) -> Arguments:
        return tensors, {}

    def check(self, *infos: TensorInfo) -> Attrs:
        for name, leaf, info in zip(self.inputs, self.leaves, infos, strict=True):
            self.require(info == leaf.info, "inputs", **{name: info, "wanted": leaf.info})
        return {}

    def shape(self, *infos: TensorInfo) -> Shape:
        return self.result.shape

    def result_dtype(self, *infos: TensorInfo) -> str:
        return self.result.dtype

    def working_dtype(self, infos: Sequence[TensorInfo | None]) -> str:
        dtypes = [x.dtype for x in (self.result, *self.leaves)]
        return next((dtype for dtype in dtypes if dtype in FLOATS), dtypes[0])
