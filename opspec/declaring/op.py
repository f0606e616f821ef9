"""`opspec.declare`, and the op that it makes."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opspec.declaring.axes import Form
from opspec.declaring.term import Term
from opspec.errors import SpecError, one_line, unknown_name
from opspec.graph.composite import Graphed
from opspec.graph.symbols import Symbol
from opspec.ops import OPS
from opspec.primitives import PRIMITIVES
from opspec.runtime.backend import Backend
from opspec.runtime.dispatch import op_function
from opspec.runtime.frontend import Ops
from opspec.spec.dtypes import FLOATS, INTEGERS
from opspec.spec.inputs import Input, Role
from opspec.spec.op import Arguments, Attrs, Shape, TensorInfo, describe

Traced = tuple[Symbol, tuple[Symbol, ...]]
_SCALARS = (bool, int, float, str, type(None))
_ORDINARY_SIZES = (3, 5, 4, 6, 7)


def declare(**described: str | Sequence[Any]) -> Callable[[Callable[..., Any]], "Declared"]:
    """Make an op of a NumPy function, with derived gradients, bounds and cases.

    Each positional parameter is a tensor, described by its axes: `x="n w"`. Each keyword-only one
    is an attribute with a default, and may be given further values to try: `eps=(1e-3, 0.5)`.
    """

    def register(reference: Callable[..., Any]) -> Declared:
        op = Declared(reference, described)
        earlier = OPS.loaded(op.name)
        is_again = isinstance(earlier, Declared) and (
            earlier.file == op.file or earlier.reference.__module__ == reference.__module__
        )
        reserved = op.name in PRIMITIVES or hasattr(Backend, op.name) or op.name in vars(Ops)
        if reserved or op.name in Backend.__annotations__ or (earlier and not is_again):
            raise SpecError(f"declare: the name {op.name!r} is in use; rename the function")
        OPS.add(op.name, op)
        return op

    return register


class Declared(Graphed):
    """Calling it runs the op on the tensors' backend, as `opspec.relu` does."""

    def __init__(self, reference: Callable[..., Any], described: Mapping[str, Any]) -> None:
        name = getattr(reference, "__name__", "")
        if not name.isidentifier() or name.startswith("_") or name.endswith("_grad"):
            raise SpecError(f"declare: the function's name is the op's, and cannot be {name!r}")
        self.reference, self.__doc__ = reference, reference.__doc__ or "A declared op."
        self.file = os.path.realpath(inspect.unwrap(reference).__code__.co_filename)
        self._signature = inspect.signature(reference)
        self.forms, self.options = _read(name, self._signature, described)
        takes = tuple(
            Input(key, f"Axes: {form.text}.", Role.ACTIVATION if form.is_floating else Role.INDEX)
            for key, form in self.forms.items()
        )
        vars(self).update(name=name, takes=takes, rules=_rules(self.forms))
        super().__init__()
        self._traced = functools.lru_cache(256)(self._trace)
        self.traced_at(self.ordinary_sizes)  # so that a mistake shows where it was made

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Term) for x in (*args, *kwargs.values())):
            return self.reference(*args, **kwargs)
        return op_function(self)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_name, (self.name,)

    @property
    def signature(self) -> inspect.Signature:
        return self._signature

    @property
    def ordinary_sizes(self) -> dict[str, int]:
        names = dict.fromkeys(x.name for form in self.forms.values() for x in form.axes if x.name)
        return {x: _ORDINARY_SIZES[i % len(_ORDINARY_SIZES)] for i, x in enumerate(names)}

    def traced_at(self, sizes: Mapping[str, int]) -> Symbol:
        """The result in float32, with the default attributes."""
        infos = (TensorInfo(x.shape(sizes), x.dtype or "float32") for x in self.forms.values())
        return self._of(tuple(infos), {key: x[0] for key, x in self.options.items()})[0]

    def arguments(self, *args: Any, **kwargs: Any) -> Arguments:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def check(self, /, *infos: TensorInfo, **attrs: Any) -> Attrs:
        named = dict(zip(self.inputs, infos, strict=True))
        self._sizes(named)
        self.check_floats(**{key: x for key, x in named.items() if not self.forms[key].dtype})
        for key, form in self.forms.items():
            allowed = INTEGERS if form.below else (form.dtype,) if form.dtype else FLOATS
            self.require(named[key].dtype in allowed, "inputs", **{key: named[key]})
        for key, value in attrs.items():
            self.require(isinstance(value, _SCALARS), "attributes", **{key: value})
        self._of(infos, attrs)
        return attrs

    def check_values(self, *tensors: Any) -> None:
        named = dict(zip(self.inputs, tensors, strict=True))
        sizes = self._sizes({key: TensorInfo(tuple(x.shape), "") for key, x in named.items()})
        for key, form in self.forms.items():
            if form.below and 0 not in named[key].shape:
                ends = int(named[key].min()), int(named[key].max())
                self.require(ends[0] >= 0 and ends[1] < sizes[form.below], "range", **{key: ends})

    def shape(self, /, *infos: TensorInfo, **attrs: Any) -> Shape:
        return self._of(infos, attrs)[0].shape

    def result_dtype(self, /, *infos: TensorInfo, **attrs: Any) -> str:
        return self._of(infos, attrs)[0].dtype

    def working_dtype(self, infos: Sequence[Any]) -> str:
        pairs = zip(self.forms.values(), infos, strict=True)
        return str(next(info.dtype for form, info in pairs if not form.dtype))

    def graph(self, dtype: str | None, arrays: Sequence[Any], attrs: Attrs) -> Traced:
        infos = [
            TensorInfo(x.shape, form.dtype or dtype or "float64")
            if form.is_floating
            else describe(x)
            for form, x in zip(self.forms.values(), arrays, strict=True)
        ]
        return self._of(tuple(infos), attrs)

    def _sizes(self, infos: Mapping[str, TensorInfo]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        fit = [form.fits(infos[key].shape, sizes) for key, form in self.forms.items()]
        self.require(all(fit), "inputs", **infos)
        for key, form in self.forms.items():
            is_possible = not form.below or sizes[form.below] > 0 or 0 in infos[key].shape
            self.require(is_possible, "range", **infos)
        return sizes

    def _of(self, infos: tuple[Any, ...], attrs: Attrs) -> Traced:
        return self._traced(infos, **attrs)

    def _trace(self, infos: tuple[TensorInfo, ...], /, **attrs: Any) -> Traced:
        leaves, working = tuple(map(Symbol, infos)), self.working_dtype(infos)
        try:
            result = self.reference(*(Term(leaf, working) for leaf in leaves), **attrs)
        except (ValueError, ArithmeticError, AssertionError, IndexError, SpecError) as error:
            shapes = ", ".join(str(list(info.shape)) for info in infos)
            raise SpecError(
                f"{self.name}: its reference refuses the shapes {shapes}: {one_line(error)} "
                f"[{self.name}.reference]"
            ) from error
        if not isinstance(result, Term):
            raise TypeError(
                f"{self.name} must return one tensor that depends on its inputs, "
                f"not a {type(result).__name__}"
            )
        return result.symbol, leaves


def _by_name(name: str) -> Any:
    return OPS.find(name)


def _read(
    name: str, signature: inspect.Signature, described: Mapping[str, Any]
) -> tuple[dict[str, Form], dict[str, tuple[Any, ...]]]:
    """Each input's form, and each attribute's values with its default first."""
    for key in described.keys() - signature.parameters.keys():
        raise SpecError(f"{name}: {unknown_name('parameter', key, signature.parameters)}")
    forms, options = {}, {}
    for key, parameter in signature.parameters.items():
        given, default = described.get(key), parameter.default
        is_attribute = parameter.kind is parameter.KEYWORD_ONLY
        if key == "grad" or (key == "dtype" and is_attribute):
            raise SpecError(f"{name}: {key} is a name that the cases use; rename the parameter")
        if is_attribute:
            tried = (
                ((not default,) if isinstance(default, bool) else ()) if given is None else given
            )
            values = (default, *(tried if isinstance(tried, (tuple, list)) else [tried]))
            if not all(isinstance(value, _SCALARS) for value in values):
                raise SpecError(f"{name}: {key} needs a default, and holds a number or a string")
            options[key] = tuple(dict.fromkeys(values))
        elif isinstance(given, str) and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            forms[key] = Form.parse(given, f"{name}: {key}")
        else:
            raise SpecError(
                f'{name}: give the axes of the tensor {key}, as in {key}="n w", or make it an '
                "attribute by putting it after a *"
            )
    axes = {axis.name for form in forms.values() for axis in form.axes if axis.name}
    if not axes or all(form.dtype for form in forms.values()):
        raise SpecError(f"{name}: it needs a named axis, and an input with no fixed dtype")
    for key in axes & {*options, "dtype"}:
        raise SpecError(f"{name}: the axis {key} needs a name of its own")
    for below in {form.below for form in forms.values() if form.below} - axes:
        raise SpecError(f"{name}: {unknown_name('axis', below, sorted(axes))}")
    return forms, options


def _rules(forms: Mapping[str, Form]) -> dict[str, str]:
    listed = ", ".join(f"{key} is [{form.text}]" for key, form in forms.items())
    return {
        "inputs": listed,
        "attributes": "each attribute is a number, a string or None",
        "range": "each index lies within its axis",
        "reference": "the reference function takes these shapes",
    }
