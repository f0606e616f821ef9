"""Several ops as one, whose intermediate results nobody sees. A compiler is free to fuse them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opspec.spec.op import Attrs, Op, Shape, TensorInfo, public_attrs

Values = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """One op of a chain. Each input is the chain's, an earlier stage's result, or absent."""

    name: str  # of its result
    op: Op
    inputs: tuple[str | None, ...]
    attrs: Attrs

    def given(self, values: Values) -> list[Any]:
        return [None if name is None else values[name] for name in self.inputs]

    def source(self, input_name: str) -> str | None:
        return self.inputs[self.op.inputs.index(input_name)]

    @property
    def sources(self) -> list[str | None]:
        """Where each of the op's gradients goes."""
        return [self.source(name) for name in self.op.differentiable]

    def outputs(self, result: Any) -> Values:
        """What the op returned, under the chain's names. New state replaces the old."""
        named = self.op.name_outputs(result)
        found = {self.name: named["y"]}
        for name in self.op.state:
            source = self.source(name)
            if source is not None:
                found[source] = named[name]
        return found


def checked_stage(
    name: str, op: Op, inputs: Sequence[str | None], attrs: Attrs, infos: dict[str, TensorInfo]
) -> Stage:
    """A stage from public attributes, or `SpecError`. Its result is added to `infos`."""
    tensors, attrs = op.arguments(*[None if key is None else infos[key] for key in inputs], **attrs)
    attrs = op.check(*tensors, **attrs)
    infos[name] = op.results(tensors, attrs)["y"]
    return Stage(name, op, tuple(inputs), attrs)


class Chain(Op):
    """Its result is the last stage's, and its attributes are held by the stages."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = tuple(stages)
        results = [stage.name for stage in stages]
        takes = {
            name: replace(item, name=name, optional=False, variadic=False)
            for stage in stages
            for name, item in zip(stage.inputs, stage.op.input.values(), strict=True)
            if name is not None and name not in results
        }
        vars(self).update(name="+".join(s.op.name for s in stages), takes=tuple(takes.values()))
        super().__init__()
        # Statistics that only pass through are not returned, as a model would not return them.
        frozen = [name for s in stages if s.attrs.get("training") is False for name in s.inputs]
        self.state = tuple(name for name in self.state if name not in frozen)
        self.outputs = ("y", *self.state)

    def arguments(self, *tensors: Any) -> tuple[tuple[Any, ...], Attrs]:
        return tensors, {}

    def _last(self, infos: Sequence[Any]) -> TensorInfo:
        known: dict[str, TensorInfo] = dict(zip(self.inputs, infos, strict=True))
        for stage in self.stages:
            checked_stage(stage.name, stage.op, stage.inputs, public_attrs(stage.attrs), known)
        return known[self.stages[-1].name]

    def check(self, *infos: Any) -> Attrs:
        self._last(infos)
        return {}

    def shape(self, *infos: Any) -> Shape:
        return self._last(infos).shape

    def values(self, tensors: Sequence[Any], apply: Callable[[Stage, list[Any]], Any]) -> Values:
        """Every input and result by name, where `apply` runs one stage on its inputs."""
        values = dict(zip(self.inputs, tensors, strict=True))
        for stage in self.stages:
            values.update(stage.outputs(apply(stage, stage.given(values))))
        return values

    def returned(self, values: Values) -> Any:
        y = values[self.stages[-1].name]
        return (y, *[values[name] for name in self.state]) if self.state else y

    def gradients(
        self, grad: Any, pull: Callable[[Stage, Any], Sequence[Any]], add: Callable[[Any, Any], Any]
    ) -> Values:
        """The gradient of each input and result, where `pull` takes one back through a stage."""
        found = {self.stages[-1].name: grad}
        for stage in self.stages[::-1]:
            for name, part in zip(stage.sources, pull(stage, found[stage.name]), strict=True):
                if name is not None:
                    found[name] = add(found[name], part) if name in found else part
        return found
