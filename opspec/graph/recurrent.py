"""One direction of a recurrent layer over (time, batch, features), step by step."""

from collections.abc import Callable, Sequence

from opspec.graph.spelling import joined, split, with_axis, without_axis
from opspec.graph.symbols import Symbol, apply

# The weights on the input and on the state, then the two biases.
Weights = Sequence[Symbol | None]
State = Sequence[Symbol]
# From the input's and the state's projections, and the state, to the next state.
Cell = Callable[[Symbol, Symbol, State], State]


def _run(cell: Cell, x: Symbol, state: State, weights: Weights, reverse: bool) -> list[Symbol]:
    """The hidden state of every step, and then the last state."""
    steps = split(apply("linear", x, weights[0], weights[2]), [1] * x.shape[0], 0)
    hidden = []
    for step in steps[::-1] if reverse else steps:
        recurrent = apply("linear", state[0], weights[1], weights[3])
        state = cell(without_axis(step, 0), recurrent, state)
        hidden.append(with_axis(state[0], 0))
    return [joined(hidden[::-1] if reverse else hidden, 0), *state]


def _gates(x: Symbol, count: int) -> list[Symbol]:
    return split(x, [x.shape[1] // count] * count, 1)


def lstm(x: Symbol, state: State, weights: Weights, *, reverse: bool) -> list[Symbol]:
    """The gates are in the order input, forget, cell, output."""

    def cell(given: Symbol, recurrent: Symbol, state: State) -> State:
        write, forget, new, read = _gates(apply("add", given, recurrent), 4)
        kept = apply("mul", apply("sigmoid", forget), state[1])
        memory = apply("add", kept, apply("mul", apply("sigmoid", write), apply("tanh", new)))
        return apply("mul", apply("sigmoid", read), apply("tanh", memory)), memory

    return _run(cell, x, state, weights, reverse)


def gru(x: Symbol, state: State, weights: Weights, *, reverse: bool) -> list[Symbol]:
    """The gates are in the order reset, update, new. The reset acts after the state's product."""

    def cell(given: Symbol, recurrent: Symbol, state: State) -> State:
        (*first, new), (*second, old) = _gates(given, 3), _gates(recurrent, 3)
        pairs = zip(first, second, strict=True)
        reset, update = (apply("sigmoid", apply("add", *pair)) for pair in pairs)
        new = apply("tanh", apply("add", new, apply("mul", reset, old)))
        return [apply("add", new, apply("mul", update, apply("sub", state[0], new)))]

    return _run(cell, x, state, weights, reverse)


def plain(
    activation: str, x: Symbol, state: State, weights: Weights, *, reverse: bool
) -> list[Symbol]:
    def cell(given: Symbol, recurrent: Symbol, state: State) -> State:
        return [apply(activation, apply("add", given, recurrent))]

    return _run(cell, x, state, weights, reverse)
