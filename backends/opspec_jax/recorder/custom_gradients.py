"""A function with a hand-written derivative, as plain equations that have the same one.

A graph's gradients follow from its nodes, and such a rule need not be the true derivative: it may
pass a gradient straight through a rounding, or be mistaken.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from opspec_jax.recorder.equations import body_of
from opspec_jax.recorder.kernels import Kernel
from opspec_jax.recorder.staging import jaxpr_of


def spelled_out(equation: Any, followed: Sequence[bool]) -> Any:
    """The jaxpr of `f(c) + rule(x - c)`, where `c` is `x` with no gradient.

    The second term is 0, and carries the gradient. None if the rule is not linear, as one that
    clips is not.
    """
    custom, body = Kernel.of(equation).function, jaxpr_as_fun(body_of(equation))
    wanted = [number for number, is_followed in enumerate(followed) if is_followed]
    dtypes = [y.aval.dtype for y in equation.outvars]
    floating = [n for n, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.floating)]

    def function(*arrays: Any) -> list[Any]:
        fixed = [jax.lax.stop_gradient(x) if n in wanted else x for n, x in enumerate(arrays)]

        def of_wanted(*varied: Any) -> list[Any]:
            results = custom(
                *(dict(enumerate(fixed)) | dict(zip(wanted, varied, strict=True))).values()
            )
            return [results[number] for number in floating]

        points = tuple(fixed[number] for number in wanted)
        zeros = tuple(_finite(arrays[number] - fixed[number]) for number in wanted)
        if equation.primitive.name == "custom_jvp_call":
            _, terms = jax.jvp(of_wanted, points, zeros)
        else:
            like, pull_back = jax.vjp(of_wanted, *points)
            (terms,) = jax.linear_transpose(pull_back, like)(zeros)
        results = list(body(*fixed))
        for number, term in zip(floating, terms, strict=True):
            results[number] += _finite(term)
        return results

    try:
        jaxpr = jaxpr_of(function, *(x.aval for x in equation.invars))
    except (NotImplementedError, AssertionError, TypeError, ValueError):
        return None
    used, _ = jax.interpreters.partial_eval.dce_jaxpr(
        jaxpr.jaxpr, [True] * len(dtypes), instantiate=True
    )
    return jaxpr.replace(jaxpr=used)


def _finite(zeros: Any) -> Any:
    """An infinity turns one of them into NaN."""
    return jnp.where(jnp.isnan(zeros), 0, zeros)
