"""LSTM, GRU and RNN, step by step."""

from collections.abc import Callable, Sequence
from functools import partial

from opspec.graph import recurrent
from opspec.graph.recurrent import Cell, State
from opspec.graph.spelling import NotSpelled, filled, joined, split, with_axis, without_axis
from opspec.graph.symbols import Symbol, apply
from opspec_onnxruntime.recorder.nodes.call import Call, Rule

# The cell of one direction, from the node and that direction's number, weights and biases.
CellMaker = Callable[[Call, int, Sequence[Symbol | None]], Cell]


def _parts(x: Symbol, count: int, axis: int) -> list[Symbol]:
    return split(x, [x.shape[axis] // count] * count, axis)


def _reordered(cell: Cell, order: Sequence[int]) -> Cell:
    def gates(x: Symbol) -> Symbol:
        parts = _parts(x, len(order), 1)
        return joined([parts[number] for number in order], 1)

    return lambda given, own, state: cell(gates(given), gates(own), state)


def _directions(a: Call) -> int:
    return int(a.inputs[1].shape[0])


def _lstm(a: Call, direction: int, weights: Sequence[Symbol | None]) -> Cell:
    """ONNX's gates are input, output, forget and cell."""
    a.require(input_forget=0, activations=["Sigmoid", "Tanh", "Tanh"] * _directions(a))
    if a.input(7):  # peepholes
        raise NotSpelled
    return _reordered(recurrent.lstm, (0, 2, 3, 1))


def _gru(a: Call, direction: int, weights: Sequence[Symbol | None]) -> Cell:
    """ONNX's gates are update, reset and new."""
    a.require(activations=["Sigmoid", "Tanh"] * _directions(a))
    if a.attr("linear_before_reset"):
        return _reordered(recurrent.gru, (1, 0, 2))
    of_new = [x and _parts(x, 3, 0)[2] for x in weights[1::2]]

    def cell(given: Symbol, own: Symbol, state: State) -> State:
        (*first, new), second = _parts(given, 3, 1), _parts(own, 3, 1)
        update, reset = (
            apply("sigmoid", apply("add", *x)) for x in zip(first, second, strict=False)
        )
        new = apply(
            "tanh", apply("add", new, apply("linear", apply("mul", reset, state[0]), *of_new))
        )
        fresh = apply("mul", apply("sub", 1.0, update), new)
        return [apply("add", fresh, apply("mul", update, state[0]))]

    return cell


def _plain(a: Call, direction: int, weights: Sequence[Symbol | None]) -> Cell:
    activation = a.attr("activations", ["Tanh"] * 2)[direction].lower()
    if activation not in ("tanh", "relu", "sigmoid"):
        raise NotSpelled
    return recurrent.plain(activation)


def _layer(make_cell: CellMaker, states: int, a: Call) -> list[Symbol]:
    a.require(layout=0)
    a.ignore("hidden_size")
    size, lengths, runs = (a.x.shape[1], a.inputs[2].shape[2]), a.input(4), []
    if lengths and 0 in a.values(4):  # onnxruntime gives such a row a state of 0
        raise NotSpelled
    for direction in range(_directions(a)):
        weight, own, bias, *first = (
            x and without_axis(_parts(x, _directions(a), 0)[direction], 0)
            for x in map(a.input, (1, 2, 3, *range(5, 5 + states)))
        )
        weights = [weight, own, *(_parts(bias, 2, 0) if bias else (None, None))]
        state = [x or filled(size, 0, a.x.dtype) for x in first]
        reverse = a.attr("direction") == "reverse" or direction == 1
        cell = make_cell(a, direction, weights)
        runs.append(recurrent.unrolled(cell, a.x, state, weights, reverse=reverse, lengths=lengths))
    return [joined([with_axis(y, -3) for y in results], -3) for results in zip(*runs, strict=True)]


RULES: dict[str, Rule] = {
    "LSTM": partial(_layer, _lstm, 2),
    "GRU": partial(_layer, _gru, 1),
    "RNN": partial(_layer, _plain, 1),
}
