"""One direction of a recurrent layer over (time, batch, features), step by step."""

from collections.abc import Callable, Sequence

from opspec.graph.spelling import joined, split, with_axis, without_axis
from opspec.graph.symbols import Symbol, apply

# The weights on the input and on the state, then the two biases.
Weights = Sequence[Symbol | None]
State = Sequence[Symbol]
# From the input's and the state's projections, and the state, to the next state.
Cell = Callable[[Symbol, Symbol, State], State]


def unrolled(
    cell: Cell,
    x: Symbol,
    state: State,
    weights: Weights,
    *,
    reverse: bool,
    lengths: Symbol | None = None,
) -> list[Symbol]:
    """The hidden state of every step, and then the last state. Past its length, a row gives 0."""
    steps = list(enumerate(split(apply("linear", x, weights[0], weights[2]), [1] * x.shape[0], 0)))
    hidden = []
    for time, step in steps[::-1] if reverse else steps:
        new = cell(without_axis(step, 0), apply("linear", state[0], weights[1], weights[3]), state)
        y = new[0]
        if lengths is not None:
            going = apply("less", time, with_axis(lengths, 1))
            y = apply("where", going, y, 0.0)
            new = [apply("where", going, *pair) for pair in zip(new, state, strict=True)]
        state = new
        hidden.append(with_axis(y, 0))
    return [joined(hidden[::-1] if reverse else hidden, 0), *state]


def _gates(x: Symbol, count: int) -> list[Symbol]:
    return split(x, [x.shape[1] // count] * count, 1)


def lstm(given: Symbol, recurrent: Symbol, state: State) -> State:
    """The gates are in the order input, forget, cell, output."""
    write, forget, new, read = _gates(apply("add", given, recurrent), 4)
    kept = apply("mul", apply("sigmoid", forget), state[1])
    memory = apply("add", kept, apply("mul", apply("sigmoid", write), apply("tanh", new)))
    return apply("mul", apply("sigmoid", read), apply("tanh", memory)), memory


def gru(given: Symbol, recurrent: Symbol, state: State) -> State:
    """The gates are in the order reset, update, new. The reset acts after the state's product."""
    (*first, new), (*second, old) = _gates(given, 3), _gates(recurrent, 3)
    pairs = zip(first, second, strict=True)
    reset, update = (apply("sigmoid", apply("add", *pair)) for pair in pairs)
    new = apply("tanh", apply("add", new, apply("mul", reset, old)))
    fresh = apply("mul", apply("sub", 1.0, update), new)
    return [apply("add", fresh, apply("mul", update, state[0]))]


def plain(activation: str) -> Cell:
    return lambda given, recurrent, _: [apply(activation, apply("add", given, recurrent))]
