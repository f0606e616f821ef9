"""Each framework's own function for each primitive, and a way to run it on a `Call`.

From the tests folder, `python -m support.primitive_kernels FRAMEWORK [PRIMITIVE...]` prints the
calls on which that framework's kernels leave the bounds.
"""

import functools
import operator
import sys

import numpy as np

import opspec
from opspec.expected import gradient_name
from opspec.primitives import PRIMITIVES
from opspec_conformance.engine.assess import Assessor
from support.primitive_calls import calls

_OPERATORS = {
    "broadcast_add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_div": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "neg": operator.neg,
    "view": lambda x, shape: x.reshape(shape),
    "slice": lambda x, starts, stops, steps: x[tuple(map(slice, starts, stops, steps))],
}


class Kernels:
    """`functions` has those whose name or arguments are not the primitive's."""

    def __init__(self):
        self.ops = opspec.load(self.name)

    def function(self, name):
        return self.functions.get(name) or _OPERATORS.get(name) or getattr(self.library, name, None)

    def run(self, call, function=None):
        """The results by name. A float64 of rank 0 beside another type goes in as a number."""
        function = functools.partial(function or self.function(call.op.name), **call.attrs)
        numbers = {k for k, x in call.named.items() if x.ndim == 0 and x.dtype == np.float64}
        numbers = set() if call.dtype == "float64" else numbers
        given = {
            k: float(x) if k in numbers else self.ops.from_numpy(x) for k, x in call.named.items()
        }
        wanted = [k for k in call.op.differentiable if k in given and k not in numbers]

        def of(*tensors):
            return function(
                *map((given | dict(zip(wanted, tensors, strict=True))).get, call.op.inputs)
            )

        tensors = [given[k] for k in wanted]
        if call.grad is None:
            return {"y": self.ops.to_numpy(of(*tensors))}
        y, gradients = self.vjp(of, tensors, self.ops.from_numpy(call.grad))
        named = {"y": y} | dict(zip(map(gradient_name, wanted), gradients, strict=True))
        return {k: self.ops.to_numpy(x) for k, x in named.items() if x is not None}


class Torch(Kernels):
    name = "torch"

    def __init__(self):
        super().__init__()
        import torch

        self.library = torch
        words = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}

        def over(function):
            return lambda x, axes, keepdims, **more: function(x, axes, keepdim=keepdims, **more)

        def scatter(x, indices, values, axis, reduce):
            if reduce is None:
                return x.scatter(axis, indices, values)
            return x.scatter_reduce(axis, indices, values, words[reduce])

        def put(x, indices, values, axis, reduce):
            if reduce in (None, "add"):
                return (x.index_add if reduce else x.index_copy)(axis, indices, values)
            spread = indices.reshape([-1 if i == axis else 1 for i in range(x.ndim)])
            return scatter(x, spread.expand_as(values), values, axis, reduce)

        self.functions = {
            "trunc_div": functools.partial(torch.div, rounding_mode="trunc"),
            "sum": lambda x, axes, keepdims: x.sum(axes, keepdims, dtype=x.dtype),
            "mean": over(torch.mean),
            "variance": over(torch.var),
            "max": over(torch.amax),
            "min": over(torch.amin),
            "any": over(torch.any),
            "all": over(torch.all),
            "prod": lambda x, axes, keepdims: x.prod(*axes, keepdims, dtype=x.dtype),
            "argmax": lambda x, axis, keepdims: x.argmax(axis, keepdims),
            "argmin": lambda x, axis, keepdims: x.argmin(axis, keepdims),
            "cumsum": lambda x, axis: x.cumsum(axis, dtype=x.dtype),
            "cumprod": lambda x, axis: x.cumprod(axis, dtype=x.dtype),
            "top_indices": lambda x, count, axis, descending: x.topk(count, axis, descending)[1],
            "nonzero": lambda x, count: x.nonzero(),
            "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
            "broadcast": lambda x, shape: x.expand(shape),
            "transpose": lambda x, axes: x.permute(axes),
            "join": lambda *xs, axis: torch.cat(xs, axis),
            "take": lambda x, indices, axis: x.index_select(axis, indices),
            "gather": lambda x, indices, axis: x.gather(axis, indices),
            "put": put,
            "scatter": scatter,
        }

    def vjp(self, function, tensors, grad):
        y = function(*(x.requires_grad_() for x in tensors))
        if y.grad_fn is None or "NotImplemented" in y.grad_fn.name():
            return y.detach(), [None] * len(tensors)
        return y.detach(), self.library.autograd.grad(y, tensors, grad)


class Paddle(Kernels):
    name = "paddle"

    def __init__(self):
        super().__init__()
        import paddle

        self.library = paddle
        words = {None: "assign", "add": "add", "mul": "mul", "max": "amax", "min": "amin"}

        def over(function):
            return lambda x, axes, keepdims: function(x, axis=list(axes), keepdim=keepdims)

        self.functions = {
            "sum": lambda x, axes, keepdims: x.sum(axes, x.dtype, keepdims),
            **{name: over(getattr(paddle, name)) for name in ("mean", "max", "min", "prod")},
            **{name: over(getattr(paddle, name)) for name in ("any", "all")},
            "variance": lambda x, axes, keepdims, correction: x.var(axes, correction > 0, keepdims),
            "argmax": lambda x, axis, keepdims: x.argmax(axis, keepdims),
            "argmin": lambda x, axis, keepdims: x.argmin(axis, keepdims),
            "cumsum": lambda x, axis: x.cumsum(axis, x.dtype),
            "cumprod": lambda x, axis: x.cumprod(axis),
            "top_indices": lambda x, count, axis, descending: x.topk(count, axis, descending)[1],
            "nonzero": lambda x, count: x.nonzero(),
            "cast": lambda x, dtype: x.astype(dtype),
            "broadcast": lambda x, shape: x.expand(shape),
            "transpose": lambda x, axes: x.transpose(axes),
            "join": lambda *xs, axis: paddle.concat(xs, axis),
            "detach": lambda x: x.detach(),
            "take": lambda x, indices, axis: x.index_select(indices, axis),
            "gather": lambda x, indices, axis: x.take_along_axis(indices, axis, broadcast=False),
            "scatter": lambda x, indices, values, axis, reduce: x.put_along_axis(
                indices, values, axis, words[reduce], broadcast=False
            ),
            "put": lambda x, indices, values, axis, reduce: (
                x.index_add(indices, axis, values) if reduce == "add" else _lacks(reduce)
            ),
        }

    def vjp(self, function, tensors, grad):
        for x in tensors:
            x.stop_gradient = False
        y = function(*tensors)
        if y.stop_gradient:
            return y, [None] * len(tensors)
        return y.detach(), self.library.grad(y, tensors, grad, allow_unused=True)


class Jax(Kernels):
    name = "jax"

    def __init__(self):
        super().__init__()
        import jax
        import jax.numpy as jnp

        self.jax, self.library = jax, jnp
        words = {None: "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}

        def over(function, **more):
            return lambda x, axes, keepdims: function(x, axes, keepdims=keepdims, **more)

        def put(x, indices, values, axis, reduce):
            return getattr(x.at[(slice(None),) * axis + (indices,)], words[reduce])(values)

        def scatter(x, indices, values, axis, reduce):
            places = list(np.indices(indices.shape, sparse=True))
            places[axis] = indices
            return getattr(x.at[tuple(places)], words[reduce])(values)

        def top_indices(x, count, axis, descending):
            return jax.lax.slice_in_dim(x.argsort(axis, descending=descending), 0, count, 1, axis)

        self.functions = {
            **{name: getattr(jax.lax, name) for name in ("rsqrt", "erf", "erfc")},
            **{name: over(getattr(jnp, name)) for name in ("mean", "max", "min", "any", "all")},
            **{name: over(getattr(jnp, name), promote_integers=False) for name in ("sum", "prod")},
            "variance": lambda x, axes, keepdims, correction: x.var(
                axes, keepdims=keepdims, ddof=correction
            ),
            "cumsum": lambda x, axis: x.cumsum(axis, x.dtype),
            "cumprod": lambda x, axis: x.cumprod(axis, x.dtype),
            "top_indices": top_indices,
            "nonzero": lambda x, count: jnp.argwhere(x, size=count),
            "cast": lambda x, dtype: x.astype(dtype),
            "broadcast": jnp.broadcast_to,
            "join": lambda *xs, axis: jnp.concatenate(xs, axis),
            "detach": jax.lax.stop_gradient,
            "gather": jnp.take_along_axis,
            "put": put,
            "scatter": scatter,
        }

    def run(self, call, function=None):
        with self.jax.enable_x64():
            return super().run(call, function)

    def vjp(self, function, tensors, grad):
        y, pull = self.jax.vjp(function, *tensors)
        return y, pull(grad)


def _lacks(what):
    raise NotImplementedError(what)


def failures(kernels, name, dtype, accept=(), **options):
    """For each call that the framework takes, what is wrong with its results, or nothing."""
    for kind, call in calls(name, dtype, **options):
        try:
            results = kernels.run(call)
        except Exception:  # each framework refuses in its own way: a dtype, a number, a zero
            continue
        outcome = Assessor(call, accept=accept).assess(results)
        yield (
            f"{call} on {kind} values: {outcome.message} {outcome.diagnosis}"
            if outcome.is_bad
            else ""
        )


def main(framework, *names):
    kernels = {one.name: one for one in (Torch, Paddle, Jax)}[framework]()
    dtypes = ("float64", "float32", "float16", "bfloat16", "int32", "uint8", "bool")
    judged = wrong = 0
    for name in names or PRIMITIVES:
        for dtype in (dtype for dtype in dtypes if dtype in PRIMITIVES[name].kinds.names):
            found = list(failures(kernels, name, dtype))
            judged, wrong = judged + len(found), wrong + sum(map(bool, found))
            if first := next(filter(None, found), None):
                print(f"{sum(map(bool, found))} of {len(found)}: {first}", flush=True)
    print(f"{wrong:,} of {judged:,} calls fail")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
