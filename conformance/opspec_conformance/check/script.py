"""A failure as a case file, and as a script that needs only NumPy and the backend."""

import base64
import itertools
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opspec.files import write_text
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import Array, widen
from opspec_conformance.cases.views import lay_out
from opspec_conformance.check.explain import Explained
from opspec_conformance.engine.judge import expected_for
from opspec_conformance.engine.outcome import Status
from opspec_conformance.formats.casefile import save_call
from opspec_conformance.workers.target import Profile, Target

_LISTED_VALUES = 200
SAVED_NAMES = rf"\w*_({'|'.join(OPS)})_\d+\.(py|safetensors)"

_PREAMBLE = '''\
"""Reproduces a failure that `opspec check` found. It exits with 0 once the fault is mended."""

import base64
import zlib
from math import inf, nan

import ml_dtypes  # teaches NumPy "bfloat16"
import numpy as np

import opspec


def array(values, dtype, shape, strides=None, offset=0):
    if isinstance(values, bytes):
        values = np.frombuffer(zlib.decompress(base64.b85decode(values)), "<f8")
    memory = np.array(values, np.float64).astype(dtype)
    return np.ndarray(shape, memory.dtype, memory, offset, strides)


def run(op, make_inputs, attrs, differentiable, kept, mode):
    """The op's outputs and gradients by name."""

    def call(function, names):
        given = make_inputs()
        present = [name for name in names if name in given]

        def body(*values):
            return function(*map(dict(zip(present, values)).get, names))

        tensors = [ops.from_numpy(given[name]) for name in present]
        result = (ops.compile(body, None if mode == "graph" else mode) if mode else body)(*tensors)
        for name, tensor in zip(present, tensors):
            same = np.array_equal(1.0 * ops.to_numpy(tensor), 1.0 * make_inputs()[name], True)
            assert same or name not in kept, f"{name} was changed"
        return result if isinstance(result, (tuple, list)) else (result,)

    def forward(*tensors):
        return getattr(ops, op)(*tensors, **attrs)

    def backward(grad, *tensors):
        return ops.gradients(op, grad, *tensors, **attrs)

    results = dict(zip(OUTPUTS, call(forward, INPUTS)))
    if differentiable:
        results.update(zip(differentiable, call(backward, ("grad", *INPUTS))))
    return results


def judge(name, tensor, dtype, value, bound):
    got = ops.to_numpy(tensor)
    assert (got.shape, got.dtype.name) == (value.shape, dtype), f"{name} is {got.dtype}{got.shape}"
    got = got.astype(np.float64)
    with np.errstate(all="ignore"):
        right = (abs(got - value) <= bound) | np.isinf(bound) | (np.isnan(got) & np.isnan(value))
        right |= got == value.astype(dtype)
    for at in map(tuple, np.argwhere(~right).tolist()):
        values = f"expected {value[at]}, got {got[at]}, bound {bound[at]}"
        raise SystemExit(f"{name}{list(at)}: {values}")

'''


def save_reproducers(
    folder: Path, target: Target, profile: Profile, explained: Sequence[Explained], taken: set[str]
) -> list[str]:
    """Write each group's minimal case and script, and return a line that says where.

    `taken` collects the names that this run has used, as two backends' names may differ only in
    what a file name drops.
    """
    lines = []
    for number, (group, call, outcome) in enumerate(explained, 1):
        start = re.sub(r"\W", "_", f"{profile.name[-60:]}_{group.op}")
        names = (f"{start}_{free}" for free in itertools.count(number))
        stem = folder / next(name for name in names if name.lower() not in taken)
        taken.add(stem.name.lower())
        gradients = outcome.fails_backward or outcome.status is not Status.FAIL
        gradients = gradients and call.grad is not None
        try:
            save_call(call, stem.with_suffix(".safetensors"))
            write_text(stem.with_suffix(".py"), script(call, target, profile.accuracy, gradients))
        except OSError as error:
            lines.append(f"{stem}.py was not saved: {error.strerror}")
        else:
            lines.append(f"saved {stem}.py and .safetensors: {group.title}")
    return lines


def script(call: Call, target: Target, accuracy: Sequence[str], gradients: bool) -> str:
    where, _, name = target.spec.rpartition(":")
    spec = f"{Path(where).resolve()}:{name}" if where.endswith(".py") else target.spec
    lines = [
        _PREAMBLE,
        f"ops = opspec.load({spec!r}, device={target.device!r}, tf32={target.allows_tf32!r})",
        f"INPUTS, OUTPUTS = {call.op.inputs!r}, {call.op.outputs!r}",
    ]
    for one in (*call.before, call):
        op = one.op
        lines += ["results = run(", f"    {op.name!r},", "    lambda: {"]
        for key, array in one.tensors.items():
            lines.append(f"        {key!r}: {_literal(lay_out(array, one.views.get(key)))},")
        names = [f"grad_{key}" for key in op.differentiable if gradients]
        kept = [key for key in one.tensors if key not in op.overwrites]
        lines += [
            "    },",
            *(f"    {v!r}," for v in (one.public_attrs, names, kept, one.mode)),
            ")",
        ]
    for key, item in expected_for(call, None if gradients else (), accuracy).items():
        value, bound = (_literal(np.array(part, order="C")) for part in (item.value, item.bound))
        lines.append(
            f"judge({key!r}, results[{key!r}], {item.dtype!r},\n    {value},\n    {bound})"
        )
    return "\n".join([*lines, 'print("conforms")', ""])


def _literal(view: Array) -> str:
    memory = view.base.ravel("K") if isinstance(view.base, np.ndarray) else view.ravel()
    values = np.asarray(widen(memory), "<f8")
    short = values.size <= _LISTED_VALUES
    data: Any = values.tolist() if short else base64.b85encode(zlib.compress(values.tobytes()))
    arguments = [data, view.dtype.name, view.shape]
    if view.base is not None:
        arguments += [view.strides, view.ctypes.data - memory.ctypes.data]
    return f"array({', '.join(map(repr, arguments))})"
