"""The cases of an op from `opspec.declare`, which follow from its axes and its graph."""

import functools
import math

from opspec.declaring.op import Declared
from opspec.errors import SpecError
from opspec.graph import behaviour
from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import Array
from opspec.spec.op import Attrs
from opspec_conformance.cases.family import Family, Settings, Shapes
from opspec_conformance.cases.labels import label_of

# In the graph's largest value. A propagated bound costs many references, so these are modest.
_BULK, _PLENTIFUL, _BLOCKED = 1 << 18, 1 << 12, 1 << 14
_LONGEST_OF_A_SQUARE = 1025
_PROBE = 256


class _Cases(Family):
    def __init__(self, op: Declared) -> None:
        self.op, self._declared = op.name, op
        sizes, defaults = op.ordinary_sizes, {key: x[0] for key, x in op.options.items()}
        # The axes that lie densely in memory.
        inner = {form.axes[-1].name for form in op.forms.values() if form.axes} & sizes.keys()
        options = {key: values for key, values in op.options.items() if len(values) > 1}
        others = [{key: values[1]} for key, values in options.items()]
        ones = dict.fromkeys(sizes, 1)
        graph = in_order([op.traced_at(sizes)])
        self._fixed = defaults
        self.kinks = tuple(sorted({0.0, *(x for node in graph for x in _kinks(node))}))
        self.multiplies = any(x.op and x.op.name in _MULTIPLYING for x in graph)
        vars(self).update(
            sizes=sizes,
            options=options,
            forms=(),
            variants={"plain": {}} | {label_of(settings): settings for settings in others},
            ragged=dict.fromkeys(inner, 37),
            aligned=dict.fromkeys(sizes, 8) | dict.fromkeys(inner, 32),
            blocked=self._grown(sizes, _BLOCKED, step=16),
            bulk={key: size | 1 for key, size in self._grown(sizes, _BULK).items()},
            plentiful=self._grown(sizes, _PLENTIFUL),
            longest={
                key: _LONGEST_OF_A_SQUARE
                for key in sizes
                if self._largest(ones | {key: _PROBE}) >= _PROBE**2
            },
        )

    @property
    def layouts(self) -> dict[str, Settings]:
        return {"": {}}

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shapes = {key: form.shape(s) for key, form in self._declared.forms.items()}
        return shapes, {key: s.get(key, value) for key, value in self._fixed.items()}

    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        return self._declared.forms[name].dtype or dtype

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        for key, form in self._declared.forms.items():
            if form.below and key in arrays:
                arrays[key] %= max(s[form.below], 1)

    def _grown(self, sizes: dict[str, int], elements: int, step: int = 1) -> dict[str, int]:
        """All axes alike, until the graph has a value of so many elements."""
        size = step
        while size < elements and self._largest(dict.fromkeys(sizes, size)) < elements:
            size += max(size // 8 // step, 1) * step
        return dict.fromkeys(sizes, size)

    def _largest(self, sizes: dict[str, int]) -> int:
        try:
            shapes = [x.shape for x in in_order([self._declared.traced_at(sizes)])]
        except SpecError:
            shapes = [form.shape(sizes) for form in self._declared.forms.values()]
        return max(map(math.prod, shapes))


_MULTIPLYING = behaviour.PRODUCTS - {"mul"} | {"attention"}
_OWN_KINKS = {"hswish": (-3.0, 3.0), "hardsigmoid": (-3.0, 3.0)}


def _kinks(node: Symbol) -> list[float]:
    """The numbers that a call compares its input with."""
    if node.op is None or not behaviour.jumps(node):
        return []
    numbers = [float(x.array) for x in node.inputs if x and x.array is not None and not x.ndim]
    return [*filter(math.isfinite, numbers), *_OWN_KINKS.get(node.op.name, ())]


@functools.cache
def family_of(op: Declared) -> Family:
    return _Cases(op)
