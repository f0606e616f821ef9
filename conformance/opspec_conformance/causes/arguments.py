"""Causes that any op can have: an argument is ignored or misread."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opspec.spec.call import Call
from opspec.spec.op import Op
from opspec.spec.windows import Padding
from opspec_conformance.cases.views import lay_out
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import Theory, rewrite

_STRIDES = Cause("strides-ignored", "strides are ignored: a view is read as if it were dense")
_OFFSET = Cause("offset-ignored", "a view's offset into its storage is ignored")
_PAIRS = ("kernel", "stride", "dilation", "padding")
_NAMED_ELSEWHERE = ("unbiased", "coordinates")  # as unbiased-variance and resize-*


def theories(op: Op) -> Iterator[Theory]:
    tensors = (*op.inputs, "grad")
    for names in (tensors, *((name,) for name in tensors)):
        yield rewrite(_STRIDES, partial(_read_densely, names, False))
        yield rewrite(_OFFSET, partial(_read_densely, names, True))
    for name, parameter in op.signature.parameters.items():
        word = name.replace("_", "-")
        ignored = Cause(f"{word}-ignored", f"{name} is ignored")
        if ignored.id in (_STRIDES.id, _OFFSET.id):
            ignored = Cause(f"{op.name.replace('_', '-')}-{ignored.id}", ignored.text)
        if name in op.optional and name not in op.state:
            yield rewrite(ignored, partial(_without, name))
        if name in op.input or name in _NAMED_ELSEWHERE:
            continue
        changes: dict[Cause, Callable[[Any], Any]] = {}
        if parameter.default is not inspect.Parameter.empty:
            changes[ignored] = partial(_instead, parameter.default)
        if name in _PAIRS:
            swapped = Cause(f"{word}-swapped", f"the height and width of {name} are swapped")
            square = Cause(f"{word}-square", f"the height of {name} serves for both axes")
            changes |= {swapped: lambda pair: pair[::-1], square: lambda pair: pair[:1] * 2}
        for cause, change in changes.items():
            yield rewrite(cause, partial(_changed, name, change))
            if name != "padding" and "padding" in op.signature.parameters:
                yield rewrite(cause, partial(_changed_under_same_padding, name, change))


def _instead(default: object, given: object) -> object:
    return default


def _without(name: str, call: Call) -> Call:
    return call.with_tensors(**{name: None})


def _changed(name: str, change: Any, call: Call) -> Call:
    return call.with_attrs(**{name: change(call.attrs[name])})


def _changed_under_same_padding(name: str, change: Any, call: Call) -> Call | None:
    """A backend gets a named padding as amounts too, which then do not follow the change."""
    padding = call.attrs["padding"]
    if not getattr(padding, "name", None):
        return None
    return _changed(name, change, call).with_attrs(padding=Padding(tuple(padding)))


def _read_densely(names: tuple[str, ...], from_start: bool, call: Call) -> Call | None:
    tensors = {}
    for name in call.views.keys() & names:
        view = lay_out(call.tensors[name], call.views[name])
        if from_start and not view.flags.c_contiguous:
            continue
        memory = (view.base if isinstance(view.base, np.ndarray) else view).ravel("K")
        start = 0 if from_start else (view.ctypes.data - memory.ctypes.data) // view.itemsize
        if start + view.size <= memory.size:  # past the storage, nothing can be predicted
            tensors[name] = memory[start : start + view.size].reshape(view.shape)
    return call.with_tensors(**tensors) if tensors else None
