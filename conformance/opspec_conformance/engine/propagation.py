"""What a chain may return: each stage's own error, carried through the stages after it.

The bound covers rounding between stages or not, batch norm folded into a neighbour's weights, and
a bias or a residual added inside a sum. docs/sequences.md has the reasoning.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opspec.expected import Expected, gradient_name
from opspec.ops._normalisation import Normalised, NormalisedError
from opspec.spec.call import Call
from opspec.spec.chain import Chain, Stage, Values
from opspec.spec.dtypes import FORMATS, Array, round_to, widen
from opspec.spec.rounding import ROUNDS_ONCE, Precision

_PRODUCTS = ("conv2d", "linear")
_NORMS = ("batch_norm", "inplace_abn")
_ACTIVATIONS = ("relu", "leaky_relu", "elu", "hswish", "sigmoid")
# No result of these moves further than the op's result for the distances that its inputs moved.
_MONOTONE = ("pad", "add", "reshape", "max_pool2d", "avg_pool2d", "global_avg_pool2d")
_EXACT_ON_INTEGERS = (*_PRODUCTS, "pad", "add", "reshape", "max_pool2d", "relu")
CHAINABLE = (*_PRODUCTS, *_NORMS, *_ACTIVATIONS, *_MONOTONE)
_OFF_INTEGERS = 1 + 2.0**-30


def reference(call: Call, chain: Chain) -> tuple[Values, Values, Values]:
    """In float64: the inputs and results, the same with the new state, and the gradients."""
    inputs = {name: widen(array) for name, array in call.named.items()}
    with np.errstate(all="ignore"):
        after = chain.values([*inputs.values()], lambda s, xs: s.op.forward(*xs, **s.attrs))
        values = after | inputs
        if call.grad is None:
            return values, after, {}
        gradients = chain.gradients(
            widen(call.grad), lambda s, g: s.op.backward(g, *s.given(values), **s.attrs), np.add
        )
    return values, after, gradients


def expect_chain(call: Call, chain: Chain, accuracy: Sequence[str]) -> dict[str, Expected]:
    values, after, gradients = reference(call, chain)
    errors = _Errors(call, chain, values, accuracy)
    dtypes = {name: array.dtype.name for name, array in call.named.items()}
    with np.errstate(all="ignore"):
        moved, last = errors.forward(), chain.stages[-1].name
        found = {"y": _expected(after[last], moved[last], call.dtype)}
        for name in chain.state:
            found[name] = _expected(after[name], errors.state[name], dtypes[name])
        if gradients:
            bounds = errors.backward(gradients)
            for name in chain.differentiable:
                item = _expected(gradients[name], bounds[name], dtypes[name])
                found[gradient_name(name)] = item
    return found


def _expected(value: Array, error: Array, dtype: str) -> Expected:
    # In float64 the reference rounds as much as the backend does.
    bound = _stored(value, error * (2 if dtype == "float64" else 1), dtype)
    return Expected(value, np.where(np.isnan(bound), np.inf, bound), dtype, nan_for_inf=True)


def _stored(value: Array, error: Array, dtype: str) -> Array:
    """`error` once the value may have been rounded to `dtype`, or flushed to 0."""
    number, size = FORMATS[dtype], np.abs(value) + error
    kept = (error == 0) & (round_to(value, dtype).astype(np.float64) == value)
    flushed = number.tiny * ((np.abs(value) - error < number.tiny) & (size > 0))
    return np.asarray(error + np.where(kept, 0.0, number.u * (1 + 2.0**-10) * size) + flushed)


class _Errors:
    def __init__(self, call: Call, chain: Chain, values: Values, accuracy: Sequence[str]) -> None:
        self.chain, self.values, self.dtype = chain, values, call.dtype
        # Nothing that a backend promises of one op holds for the roundings between two.
        self.p = Precision(call.dtype, tuple(a for a in accuracy if a != ROUNDS_ONCE))
        self.exact = all(stage.op.name in _EXACT_ON_INTEGERS for stage in chain.stages) and all(
            (np.rint(array) == array).all() for array in (*values.values(), *call.tensors.values())
        )
        products = [s.given(values)[1] for s in chain.stages if s.op.name in _PRODUCTS]
        # What a term loses by joining the longest sum in the chain.
        terms = max((max(w[0].size, w[:, 0].size) + 2 for w in products), default=0)
        self.joined = 0.0 if self.exact else terms * self.p.sum_u
        # A weight that was scaled by a batch norm's gain may be flushed to 0.
        norms = [self._norm(stage) for stage in chain.stages if stage.op.name in _NORMS]
        gains = [np.abs(n.scale * n.inverse_std) for n in norms]
        self.flushed = max((self.p.tiny / g[g > 0].min(initial=1) for g in gains), default=0.0)
        self.folds = bool(norms)
        self.moved: Values = {name: np.zeros_like(values[name]) for name in chain.inputs}
        self.state: Values = {}

    def forward(self) -> Values:
        """How far each stage's result may be off. The last one's is not yet rounded."""
        for stage in self.chain.stages:
            y = self.values[stage.name]
            own = stage.op.forward_error(self.p, y, *self._operands(stage), **stage.attrs)
            own = stage.outputs(own)
            error = own.pop(stage.name) + self._carried(stage, own) + np.zeros_like(y)
            self.state |= own
            is_last = stage is self.chain.stages[-1]
            self.moved[stage.name] = error if is_last else self._stored(y, error)
        return self.moved

    def backward(self, gradients: Values) -> Values:
        errors = {
            self.chain.stages[-1].name: np.zeros_like(self.values[self.chain.stages[-1].name])
        }
        for stage in self.chain.stages[::-1]:
            grad, arrays = gradients[stage.name], self.values
            incoming = self._stored(grad, errors[stage.name])
            own = stage.op.backward_error(self.p, grad, *self._operands(stage), **stage.attrs)
            carried = self._carried_back(stage, grad, incoming)
            parts = stage.op.backward(grad, *stage.given(arrays), **stage.attrs)
            for name, part, *terms in zip(stage.sources, parts, own, carried, strict=True):
                if name is None:
                    continue
                error = terms[0] + terms[1] + np.zeros_like(part)
                if name in errors:  # two gradients are stored, and then added
                    other = gradients[name] - part
                    error = self._stored(part, error) + self._stored(other, errors[name])
                    error = error + self.joined * (np.abs(part) + np.abs(other))
                errors[name] = error
        return errors

    def _stored(self, value: Array, error: Array) -> Array:
        return _stored(value, error, self.dtype)

    def _operands(self, stage: Stage) -> list[Any]:
        arrays = stage.given(self.values)
        if stage.op.name in _PRODUCTS and not self.exact:
            arrays[1] = arrays[1] * _OFF_INTEGERS  # folded weights do not sum exactly
        return arrays

    def _norm(self, stage: Stage) -> Normalised:
        x, scale, *others = stage.given(self.values)
        attrs = {key: stage.attrs[key] for key in ("training", "momentum", "eps", "layout")}
        if stage.op.name == "inplace_abn" and scale is not None:
            scale = np.abs(scale) + attrs["eps"]
        return Normalised(x, scale, *others, **attrs)

    def _folding(self, parameter: Array) -> Array:
        """How far a weight or a bias moves if it is scaled and stored again."""
        return np.asarray(self.folds * (2 * self.p.u * np.abs(parameter) + self.flushed))

    def _carried(self, stage: Stage, state: Values) -> Any:
        """How far the errors of a stage's inputs move its result. It adds to those of `state`."""
        op, attrs = stage.op, stage.attrs
        arrays, moved = stage.given(self.values), stage.given(self.moved)
        if op.name in _ACTIVATIONS:
            return self._activated(stage, arrays[0], moved[0])
        if op.name in _PRODUCTS:
            x, weight, bias = arrays
            refit = None if bias is None else self._folding(bias)
            by_weight = op.forward(np.abs(x) + moved[0], self._folding(weight), refit, **attrs)
            return op.forward(moved[0], np.abs(weight), None, **attrs) + by_weight
        if op.name in _NORMS:
            n = self._norm(stage)
            unit, _ = _moved_unit(n, moved[0])
            if n.training and n.old:
                shift = np.sqrt(n.average(np.square(moved[0])))
                variance = 2 * shift * (2 * np.sqrt(n.var) + shift)  # unbiased is at most twice
                for name, change in zip(op.state, (shift, variance), strict=True):
                    state[str(stage.source(name))] += n.momentum * change.ravel()
            terms = (np.abs(n.x) + np.abs(n.mean)) * np.abs(n.scale) * n.inverse_std
            error = np.abs(n.scale) * unit + self.joined * (terms + np.abs(n.bias))
            return error * max(1.0, abs(attrs.get("activation_param", 1.0)))
        if op.name == "add":
            return moved[0] + moved[1] + self.joined * (np.abs(arrays[0]) + np.abs(arrays[1]))
        return op.forward(*moved, **attrs | ({"value": 0.0} if op.name == "pad" else {}))

    def _activated(self, stage: Stage, x: Array, moved: Array) -> Array:
        slope = np.abs(stage.op.backward(np.ones_like(x), x, **stage.attrs)[0])
        return np.asarray(moved * (slope + _slope_change(stage, x, moved)))

    def _carried_back(self, stage: Stage, grad: Array, incoming: Array) -> Sequence[Any]:
        """How far the errors of `grad` and of the inputs move each of a stage's gradients."""
        op, attrs, size = stage.op, stage.attrs, np.abs(grad) + incoming
        arrays, moved = stage.given(self.values), stage.given(self.moved)
        if op.name in _ACTIVATIONS:
            through = np.abs(op.backward(incoming, *arrays, **attrs)[0])
            return (through + size * _slope_change(stage, arrays[0], moved[0]),)
        if op.name in _PRODUCTS:
            x, weight, bias = arrays
            by_grad = op.backward(incoming, np.abs(x), np.abs(weight), bias, **attrs)
            by_inputs = op.backward(size, moved[0], self._folding(weight), None, **attrs)
            return by_grad[0] + by_inputs[0], by_grad[1] + by_inputs[1], by_grad[2]
        if op.name == "batch_norm":
            n = self._norm(stage)
            unit, relative_std = _moved_unit(n, moved[0])
            error = NormalisedError(self.p, n)
            error.relative_std = error.relative_std + relative_std
            error.inverse_std = error.inverse_std * (1 + relative_std)
            return error.gradients(grad, incoming + self.joined * size, unit)
        if op.name == "inplace_abn" or (op.name == "max_pool2d" and moved[0].any()):
            return [np.inf] * len(op.differentiable)  # another element may win, or change sides
        return op.backward(incoming, *arrays, **attrs)


def _moved_unit(n: Normalised, moved: Array) -> tuple[Array, Any]:
    """How far `(x - mean) / std` moves with `x`, and the relative change of `1 / std`."""
    if not n.training:
        return moved * n.inverse_std, 0.0
    # A standard deviation moves by no more than the root mean square of its terms' moves.
    share = np.sqrt(n.average(np.square(moved))) * n.inverse_std
    relative = np.where(share < 1, share / (1 - share), np.inf)
    centred = (moved + n.average(moved)) * n.inverse_std
    return centred * (1 + relative) + np.abs(n.unit) * relative, relative


def _slope_change(stage: Stage, x: Array, moved: Array) -> Array:
    """The most that the slope changes within `moved` of `x`, where a kink may lie."""

    def slope(at: Array) -> Array:
        return np.asarray(stage.op.backward(np.ones_like(at), at, **stage.attrs)[0])

    ends = np.maximum(*(np.abs(slope(x + step) - slope(x)) for step in (moved, -moved)))
    # Between the ends, a curved slope may go further than at either.
    curvature = {"hswish": 1 / 3, "sigmoid": 0.1, "elu": abs(stage.attrs.get("alpha", 1))}
    return np.asarray(ends + 2 * curvature.get(stage.op.name, 0.0) * moved)
