"""Run a jaxpr equation by equation, and through every call, loop and branch in it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from opspec.graph.spelling import joined, split, viewed, with_axis
from opspec.runtime.frameworks import READABLE
from opspec.spec.dtypes import FLOATS, round_to
from opspec.trace.calls import OPAQUE, RANDOM
from opspec_jax.recorder import custom_gradients, equations, idioms, op_calls
from opspec_jax.recorder.kernels import Kernel
from opspec_jax.recorder.places import Place, own_function
from opspec_jax.recorder.tape import Spelling, Tape, Value

Values = Sequence[Value]

_CALLS = ("jit", "closed_call", "core_call", "remat2", "checkpoint")
# They tell the compiler something, and give back what they got.
_HINTS = ("copy", "name", "device_put", "sharding_constraint", "optimization_barrier", "reshard")
_MOVES = {"reshape", "squeeze", "transpose", "rev", "slice", "split", "unstack", "concatenate"}
_MOVES |= {"stack", "stop_gradient", "iota", "broadcast_in_dim", "convert_element_type"}
_REFERENCES = ("new_ref", "empty_ref", "get", "swap", "addupdate")
_DRAWS = ("random_", "rng_", "threefry")


class Interpreter:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._constants: dict[int, tuple[Any, Value]] = {}
        self._plans: dict[Any, list[Any]] = {}
        self._handlers: dict[str, Callable[[Any, Values, Place], Values]] = {
            **dict.fromkeys(_CALLS, self._call),
            **dict.fromkeys(_HINTS, lambda equation, inputs, place: inputs),
            "custom_jvp_call": self._custom,
            "custom_vjp_call": self._custom,
            "convert_element_type": self._convert,
            "cond": self._cond,
            "while": self._while,
            "scan": self._scan,
        }

    def run(self, closed: Any, inputs: Values, place: Place) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.constvars, map(self._constant, closed.consts), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, Literal)
            return Value.literal(atom.val, atom.aval.dtype) if is_literal else values[atom]

        if jaxpr not in self._plans:  # a loop's body comes back
            self._plans[jaxpr] = idioms.with_idioms(jaxpr)
        for step in self._plans[jaxpr]:
            given = [read(atom) for atom in step.invars]
            if isinstance(step, idioms.Idiom):
                here = place.of(step.last)
                results: Values = self._tape.step(step.name, here, step.kernel, given, step.spell)
            else:
                handler = self._handlers.get(step.primitive.name, self._primitive)
                results = handler(step, given, place.of(step))
            values.update(zip(step.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, array: Any) -> Value:
        if id(array) not in self._constants:
            self._constants[id(array)] = array, self._tape.constant(array)
        return self._constants[id(array)][1]

    def _primitive(self, equation: Any, inputs: Values, place: Place) -> Values:
        name = equation.primitive.name
        spelling = partial(equations.spell, equation)
        if name in _REFERENCES:
            raise TypeError(f"opspec_jax.record cannot follow a mutable jax.Ref ({place.source})")
        if _only_moves(equation, inputs):
            return self._tape.move(name, place, inputs, spelling)
        kind = RANDOM if name.startswith(_DRAWS) else OPAQUE
        return self._step(name, equation, inputs, place, spelling, kind)

    def _step(
        self,
        function: str,
        equation: Any,
        inputs: Values,
        place: Place,
        spelling: Spelling | None = None,
        kind: str = OPAQUE,
    ) -> Values:
        attrs = {key: str(x) for key, x in equation.params.items() if _is_plain(x)}
        return self._tape.step(function, place, Kernel.of(equation), inputs, spelling, attrs, kind)

    def _convert(self, equation: Any, inputs: Values, place: Place) -> Values:
        (x,), dtype = inputs, str(equation.params["new_dtype"])
        if x.dtype == dtype:
            return inputs
        if x.symbol or dtype not in FLOATS or not x.spelled():
            return self._primitive(equation, inputs, place)
        number = x.number if x.dtype in FLOATS or x.shape else float(x.array)
        return [replace(x, dtype=dtype, array=round_to(x.array, dtype), number=number)]

    def _call(self, equation: Any, inputs: Values, place: Place) -> Values:
        body = equations.body_of(equation)
        if equation.primitive.name != "jit":
            return self.run(body, inputs, place)
        call = op_calls.CALLS.get(equation.params["name"])
        if call and len(call.given) == len(inputs):
            kernel, name = Kernel.of(equation), call.op.name
            return self._tape.step(name, place, kernel, inputs, call.spell, states=call.states)
        keys = [x for x in inputs if x.dtype.startswith("key")]
        if (name := own_function(body)) and keys and not any(x.symbol for x in inputs):
            return self._step(name, equation, inputs, place, kind=RANDOM)
        return self.run(body, inputs, place.inside(body))

    def _custom(self, equation: Any, inputs: Values, place: Place) -> Values:
        body = equations.body_of(equation)
        if name := own_function(body):  # its rule is its derivative, and is judged as that
            return self._step(name, equation, inputs, place, partial(equations.spell, equation))
        followed = [x.followed for x in inputs]
        if not any(followed):
            return self.run(body, inputs, place)
        if (spelled_out := custom_gradients.spelled_out(equation, followed)) is None:
            return self._step(body.jaxpr.debug_info.func_name, equation, inputs, place)
        return self.run(spelled_out, inputs, place)

    def _cond(self, equation: Any, inputs: Values, place: Place) -> Values:
        branches = equation.params["branches"]
        index = int(np.clip(self._tape.read(inputs[0]), 0, len(branches) - 1))
        return self.run(branches[index], inputs[1:], place)

    def _while(self, equation: Any, inputs: Values, place: Place) -> Values:
        params = equation.params
        of_test, of_body, state = _cut(inputs, params["cond_nconsts"], params["body_nconsts"])
        if params["cond_jaxpr"].out_avals[0].shape:  # under vmap, each row stops by itself
            return self._primitive(equation, inputs, place)
        while self._tape.read(self.run(params["cond_jaxpr"], [*of_test, *state], place)[0]):
            state = self.run(params["body_jaxpr"], [*of_body, *state], place)
        return state

    def _scan(self, equation: Any, inputs: Values, place: Place) -> Values:
        params, length = equation.params, equation.params["length"]
        if length == 0:
            return self._primitive(equation, inputs, place)
        fixed, state, sequences = _cut(inputs, params["num_consts"], params["num_carry"])
        rows = [self._rearrange(_UNSTACK, _unstacked, [x], place) for x in sequences]
        steps: dict[int, Values] = {}
        for time in range(length)[:: -1 if params["reverse"] else 1]:
            results = self.run(params["jaxpr"], [*fixed, *state, *(x[time] for x in rows)], place)
            state, steps[time] = results[: len(state)], results[len(state) :]
        columns = zip(*(steps[time] for time in range(length)), strict=True)
        return [*state, *(self._rearrange(_STACK, _stacked, x, place)[0] for x in columns)]

    def _rearrange(self, kernel: Kernel, spelling: Spelling, xs: Values, place: Place) -> Values:
        if xs[0].dtype in READABLE:
            return self._tape.move(str(kernel.key), place, xs, spelling)
        return self._tape.step(str(kernel.key), place, kernel, xs, None)


def _only_moves(equation: Any, inputs: Values) -> bool:
    """Whether JAX has no choice, forward or backward. A broadcast's gradient is a sum."""
    name, y = equation.primitive.name, equation.outvars and equation.outvars[0].aval
    if name not in _MOVES or not y or not {str(y.dtype), *(x.dtype for x in inputs)} <= {*READABLE}:
        return False
    if name == "broadcast_in_dim" and inputs[0].followed:
        return math.prod(inputs[0].shape) == int(y.size)
    return name != "convert_element_type" or str(y.dtype) in FLOATS


_UNSTACK = Kernel("unstack", lambda x: list(jnp.unstack(x)))
_STACK = Kernel("stack", lambda *xs: [jnp.stack(xs)])


def _unstacked(symbols: list[Any], arrays: list[Any]) -> list[Any]:
    (x,) = symbols
    return [viewed(row, x.shape[1:]) for row in split(x, [1] * x.shape[0], 0)]


def _stacked(symbols: list[Any], arrays: list[Any]) -> list[Any]:
    return [joined([with_axis(x, 0) for x in symbols], 0)]


def _cut(values: Values, first: int, second: int) -> tuple[Values, Values, Values]:
    return values[:first], values[first : first + second], values[first + second :]


def _is_plain(param: Any) -> bool:
    """Whether its text says the same in every run."""
    leaves = jax.tree.leaves(param)
    return bool(leaves) and not any(callable(x) or isinstance(x, ClosedJaxpr) for x in leaves)
