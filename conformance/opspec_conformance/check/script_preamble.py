"""The part that every saved script shares. It follows `engine.execute` step for step."""

PREAMBLE = '''\
"""Reproduces a failure that `opspec check` found. It exits with 0 once the fault is mended."""

import base64
import zlib
from dataclasses import dataclass
from math import inf, nan
from pathlib import Path

import ml_dtypes  # teaches NumPy "bfloat16"
import numpy as np

import opspec

MARGIN = 4096  # bytes of poison on either side of an input
COMPILED = {}
WATCHED = []  # checks that inputs, the memory around them and earlier results are unchanged


def array(values, dtype, shape, strides=None, offset=0):
    if isinstance(values, bytes):
        values = np.frombuffer(zlib.decompress(base64.b85decode(values)), "<f8")
    memory = np.array(values, np.float64).astype(dtype)
    return np.ndarray(shape, memory.dtype, memory, offset, strides)


class Padding(tuple):
    name = None


def padding(pairs, name):
    made = Padding(pairs)
    made.name = name
    return made


def same(tensor, values):
    return np.array_equal(ops.to_numpy(tensor).astype("f8"), values.astype("f8"), equal_nan=True)


def watch(tensor, name):
    was = np.array(ops.to_numpy(tensor))
    WATCHED.append((lambda: same(tensor, was), f"{name} was changed"))
    return was


def guarded(name, view, poison):
    """A copy of `view` with the same strides, between margins of poison."""
    if not view.size:
        return view.copy()
    margin = np.full(MARGIN // view.itemsize, poison, view.dtype)
    memory = np.concatenate([margin, view.base.ravel(), margin]).view("u1")
    before, start = memory.copy(), view.ctypes.data - view.base.ctypes.data

    def placed(whole):
        inner = np.frombuffer(whole[MARGIN:-MARGIN].data, view.dtype)
        return np.ndarray(view.shape, view.dtype, inner, start, view.strides)

    def intact():
        placed(before)[...] = placed(memory)
        return (before == memory).all()

    WATCHED.append((intact, f"the memory around {name} was written"))
    return placed(memory)


@dataclass
class Call:
    stages: list  # (result, op, inputs, attributes, new statistics, inputs that have a gradient)
    arrays: dict
    poison: dict
    outputs: dict
    overwritten: list
    gradients: list
    by_vjp: bool
    mode: str | None

    def through(self, stages, values):
        values = dict(values)
        for name, op, inputs, attrs, state, _ in stages:
            result = getattr(ops.backend, op)(*[values.get(key) for key in inputs], **attrs)
            values[name], *new = result if state else (result,)
            values.update(zip(state, new))
        return values

    def forward(self, values):
        values = self.through(self.stages, values)
        found = tuple([values[name] for name in self.outputs.values()])
        return found if len(found) > 1 else found[0]

    def backward(self, values, forward=None):
        def result(*chosen):
            found = (forward or self.forward)({**values, **dict(zip(self.gradients, chosen))})
            return found[0] if len(self.outputs) > 1 else found

        if self.by_vjp:
            chosen = tuple([values[name] for name in self.gradients])
            return tuple(ops.backend.vjp(result, chosen, values["grad"]))
        found = {self.stages[-1][0]: values["grad"]}
        values = {**self.through(self.stages[:-1], values), **values}
        for name, op, inputs, attrs, _, sources in self.stages[::-1]:
            gradient = getattr(ops.backend, f"{op}_grad")
            parts = gradient(found[name], *[values.get(key) for key in inputs], **attrs)
            for key, part in zip(sources, parts, strict=True):
                assert key or part is None, "a gradient came back for an absent input"
                if key:
                    found[key] = ops.backend.add(found[key], part) if key in found else part
        return tuple([found[name] for name in self.gradients])

    def compiled(self, function, names):
        key = repr((function.__name__, self.stages, self.mode))
        if key not in COMPILED:
            mode = None if self.mode == "graph" else self.mode
            COMPILED[key] = ops.compile(lambda *xs: function(dict(zip(names, xs))), mode)
        return lambda values: COMPILED[key](*[values[name] for name in names])

    def one_pass(self, backward, kept):
        inputs = [name for name in self.arrays if name != "grad"]
        names = ["grad", *inputs] if backward else inputs
        function = self.backward if backward else self.forward
        if self.mode and backward and self.by_vjp and not ops.backend.graph_modes:
            function = lambda values: self.backward(values, self.compiled(self.forward, inputs))
        elif self.mode:
            function = self.compiled(function, names)
        if self.mode:  # it is traced on other values
            function({name: ops.from_numpy(np.roll(self.arrays[name], 1)) for name in names})
        tensors = dict(kept)
        for name in names:
            if name not in kept:
                tensors[name] = ops.from_numpy(guarded(name, self.arrays[name], self.poison[name]))
            if name not in self.overwritten:
                watch(tensors[name], name)
        found = function(tensors)
        labels = [f"grad_{name}" for name in self.gradients] if backward else self.outputs
        found = found if isinstance(found, (tuple, list)) else (found,)
        results = {name: watch(tensor, name) for name, tensor in zip(labels, found)}
        for holds, message in WATCHED:
            assert holds(), message
        return results

    def run(self, before=(), kept={}):
        for earlier in before:
            earlier.run()
        results = self.one_pass(False, kept)
        if self.gradients:
            for earlier in before[:1]:
                earlier.run()
            results |= self.one_pass(True, kept)
        return results


def made(arrays):
    sources = {name: np.array(values) for name, values in arrays.items()}
    return {name: (ops.from_numpy(source), source) for name, source in sources.items()}


def updated(call, previous):
    """Tensors that the backend has met with the `previous` values, and that now hold the call's."""
    kept = made({k: v for k, v in (call.arrays | previous).items() if k not in call.overwritten})
    tensors = {name: tensor for name, (tensor, _) in kept.items()}
    for _ in range(2):
        call.run(kept=tensors)
    WATCHED.clear()
    for name in previous:
        (tensor, source), values = kept[name], call.arrays[name]
        if not hasattr(tensor, "__setitem__"):
            source[...] = values
            continue
        target = tensor.detach() if hasattr(tensor, "data_ptr") else tensor
        if target is not tensor and not values.ndim:
            target.fill_(values.item())
            continue
        try:
            target[...] = ops.from_numpy(np.array(values))
        except (TypeError, ValueError):
            target[...] = values
    return tensors


def recycled(call, previous):
    """New tensors, where ones with the `previous` values lay if the allocator grants that."""

    def place(tensor, source):
        if hasattr(tensor, "data_ptr"):
            return tensor.data_ptr(), id(tensor)
        return (tensor if isinstance(tensor, np.ndarray) else source).ctypes.data, id(tensor)

    old, tensors = [made(previous) for _ in range(6)], {}
    for number in range(6):
        call.run(kept={name: pair[0] for name, pair in old[number].items()})
    WATCHED.clear()
    for name in previous:
        addresses, ids = zip(*[place(*one.pop(name)) for one in old])
        new = [made({name: call.arrays[name]})[name] for _ in range(4096)]
        worth = 3 if isinstance(new[0][0], np.ndarray) or hasattr(new[0][0], "data_ptr") else 1
        scores = [worth * (place(*x)[0] in addresses) + 2 * (place(*x)[1] in ids) for x in new]
        tensors[name] = new[scores.index(max(scores))][0]
    return tensors


def judge(name, got, dtype, value, bound):
    assert (got.shape, got.dtype.name) == (value.shape, dtype), f"{name} is {got.dtype}{got.shape}"
    got = got.astype(np.float64)
    with np.errstate(all="ignore"):
        right = (abs(got - value) <= bound) | np.isinf(bound) | (np.isnan(got) & np.isnan(value))
        right |= got == value.astype(dtype)
    for at in map(tuple, np.argwhere(~right).tolist()):
        values = f"expected {value[at]}, got {got[at]}, bound {bound[at]}"
        raise SystemExit(f"{name}{list(at)}: {values}")

'''
