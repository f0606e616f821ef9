"""What another package would declare: ops, their cases, and backends for them."""

from typing import ClassVar

import numpy as np

import opspec
from opspec.spec import Autocast, Input, Op, Role
from opspec_conformance.cases import Family


class Mul(Op):
    """`x * y`."""

    name = "times"
    takes = (Input("x", "A tensor."), Input("y", "Another of that shape."))
    commutes, autocast = True, Autocast.WIDEST

    def arguments(self, x, y):
        return (x, y), {}

    def check(self, x, y):
        self.check_floats(x=x, y=y)
        return {}

    def forward(self, x, y):
        return x * y

    def backward(self, grad, x, y):
        return grad * y, grad * x

    def forward_error(self, p, product, x, y):
        return np.nan_to_num(p.flushed(x) * abs(y) + p.flushed(y) * abs(x))

    def backward_error(self, p, grad, x, y):
        return self.forward_error(p, None, grad, y), self.forward_error(p, None, grad, x)


class Greater(Mul):
    """`x > y`, as booleans."""

    name = "exceeds"
    commutes = False

    def result_dtype(self, x, y):
        return "bool"

    def forward(self, x, y):
        return x > y

    def forward_error(self, p, result, x, y):
        return 0.0


class Concat(Op):
    """Joins tensors along their first axis."""

    name = "stack_rows"
    takes = (Input("xs", "Tensors that differ only in their first size.", variadic=True),)

    def arguments(self, *xs):
        return xs, {}

    def check(self, *xs):
        self.check_floats(**dict(zip(self.inputs, xs, strict=True)))
        return {}

    def shape(self, *xs):
        return sum(x.shape[0] for x in xs), *xs[0].shape[1:]

    def forward(self, *xs):
        return np.concatenate(xs)

    def backward(self, grad, *xs):
        return tuple(np.split(grad, np.cumsum([len(x) for x in xs[:-1]], dtype=int)))

    def forward_error(self, p, y, *xs):
        return 0.0

    def backward_error(self, p, grad, *xs):
        return (0.0,) * len(xs)


class Embedding(Op):
    """The rows of `table` that `ids` name."""

    name = "look_up"
    takes = (Input("ids", "Rows.", Role.INDEX), Input("table", "A matrix.", Role.PARAMETER))
    rules: ClassVar = {"range": "every id names a row"}

    def arguments(self, ids, table):
        return (ids, table), {}

    def check(self, ids, table):
        self.check_floats(table=table)
        self.require(table.shape[0] > 0, "range", table=table)
        return {}

    def check_values(self, ids, table):
        self.require(all(0 <= i < table.shape[0] for i in ids.tolist()), "range", ids=ids)

    def shape(self, ids, table):
        return *ids.shape, table.shape[1]

    def forward(self, ids, table):
        return table[ids]

    def backward(self, grad, ids, table):
        total = np.zeros(table.shape)
        np.add.at(total, ids, grad)
        return (total,)

    def forward_error(self, p, y, ids, table):
        return 0.0

    def backward_error(self, p, grad, ids, table):
        return (p.routing_error(lambda part: self.backward(part, ids, table)[0], grad),)


class Rows(Family):
    sizes: ClassVar = {"n": 3, "w": 5}
    ragged: ClassVar = {"w": 37}
    aligned: ClassVar = {"w": 32}
    bulk: ClassVar = {"n": 101, "w": 103}

    def __init__(self, op):
        self.op = op

    def arrange(self, s):
        return dict.fromkeys("xy", (s["n"], s["w"])), {}

    def aimed(self):
        yield "ties", {}, {"*": "ties"}


class Joined(Rows):
    options: ClassVar = {"count": (2, 1, 3)}

    def arrange(self, s):
        return {f"xs{i}": (s["n"] + i, s["w"]) for i in range(s["count"])}, {}


class LookedUp(Rows):
    def arrange(self, s):
        return {"ids": (s["n"],), "table": (4, s["w"])}, {}

    def dtype_of(self, name, s, dtype):
        return "int64" if name == "ids" else dtype

    def adjust(self, arrays, s):
        arrays["ids"] %= 4


times, exceeds, stack_rows, look_up = Mul(), Greater(), Concat(), Embedding()
times_cases, exceeds_cases = Rows("times"), Rows("exceeds")
stack_rows_cases, look_up_cases = Joined("stack_rows"), LookedUp("look_up")
NAMES = ("times", "exceeds", "stack_rows", "look_up")


class Right(opspec.Backend):
    name, dtypes = "right", ("float32",)

    def times(self, x, y):
        return x * y

    def times_grad(self, grad, x, y):
        return grad * y, grad * x

    def exceeds(self, x, y):
        return x > y

    def stack_rows(self, *xs):
        return np.concatenate(xs)

    def stack_rows_grad(self, grad, *xs):
        return stack_rows.backward(grad, *xs)

    def look_up(self, ids, table):
        return table[ids]

    def look_up_grad(self, grad, ids, table):
        return (look_up.backward(grad, ids, table)[0].astype(table.dtype),)


class Wrong(Right):
    name = "wrong"

    def times_grad(self, grad, x, y):
        return grad * x, grad * y

    def exceeds(self, x, y):
        return x >= y

    def stack_rows(self, *xs):
        return np.concatenate((*xs[2:], *xs[:2]))

    def look_up_grad(self, grad, ids, table):
        total = np.zeros_like(table)
        total[ids] = grad  # a repeated id keeps only its last gradient
        return (total,)
