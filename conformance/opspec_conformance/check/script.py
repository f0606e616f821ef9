"""A failure as a case file, and as a script that needs only opspec and the backend."""

import base64
import itertools
import os
import re
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opspec.files import write_text
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.chain import Chain, Stage
from opspec.spec.dtypes import HALVES, Array, widen
from opspec.spec.windows import Padding
from opspec_conformance.cases.views import lay_out
from opspec_conformance.causes.cause import UNSUPPORTED
from opspec_conformance.check.explain import Explained
from opspec_conformance.check.script_preamble import PREAMBLE
from opspec_conformance.engine.guards import poison_for
from opspec_conformance.engine.judge import expected_for
from opspec_conformance.engine.outcome import Status
from opspec_conformance.formats.casefile import save_call
from opspec_conformance.workers.target import Profile, Target

_LISTED_VALUES = 200
SAVED_NAMES = rf"\w*_({'|'.join(OPS)})_\d+\.(py|safetensors)"


def save_reproducers(
    folder: Path, target: Target, profile: Profile, explained: Sequence[Explained], taken: set[str]
) -> list[str]:
    """Write each group's minimal case and script, and return a line that says where.

    `taken` collects the names that this run has used, as two backends' names may differ only in
    what a file name drops.
    """
    lines = []
    for number, (group, call, outcome) in enumerate(explained, 1):
        if outcome.cause == UNSUPPORTED:  # no result is wrong, so a script would pass
            continue
        start = re.sub(r"\W", "_", f"{profile.name[-60:]}_{group.op}")
        names = (f"{start}_{free}" for free in itertools.count(number))
        stem = folder / next(name for name in names if name.lower() not in taken)
        taken.add(stem.name.lower())
        gradients = (
            outcome.fails_backward or outcome.status is not Status.FAIL or bool(call.previous)
        )
        gradients = gradients and call.grad is not None
        accepted = [finding.tensor for finding in outcome.findings if finding.accepted]
        text = script(call, target, profile, gradients, folder, accepted)
        try:
            save_call(call, stem.with_suffix(".safetensors"))
            write_text(stem.with_suffix(".py"), text)
        except OSError as error:
            lines.append(f"{stem}.py was not saved: {error.strerror}")
        else:
            lines.append(f"saved {stem}.py and .safetensors: {group.title}")
    return lines


def script(
    call: Call,
    target: Target,
    profile: Profile,
    gradients: bool,
    folder: Path,
    accepted: Collection[str] = (),
) -> str:
    """The text of a script that will lie in `folder`, and judge all but the `accepted` tensors."""
    spec = _spec(target.spec, folder)
    has_methods = {op.name for op in call.ops} <= {*profile.gradient_methods}
    gradients = gradients and (profile.has_vjp or has_methods)
    before = "".join(f"\n{_call(one, profile, gradients)}," for one in call.before)
    previous = "".join(f"\n    {k!r}: {_literal(v.copy())}," for k, v in call.previous.items())
    lines = [
        PREAMBLE,
        f"ops = opspec.load({spec}, device={target.device!r}, tf32={target.allows_tf32!r})",
        f"before = [{before}]",
        f"call = {_call(call, profile, gradients)}",
        f"previous = {{{previous}}}",
        "expected = {",
    ]
    expected = expected_for(call, None if gradients else (), profile.accuracy)
    for key in (name for name in call.result_names if name in expected):
        if key in accepted:
            lines.append(f"    # {key} follows an accepted cause, and is not judged here")
            continue
        item = expected[key]
        value, bound = (_literal(np.array(part, order="C")) for part in (item.value, item.bound))
        lines.append(f"    {key!r}: ({item.dtype!r},\n        {value},\n        {bound}),")
    reuse = "recycled" if call.recycled else "updated"
    lines += [
        "}",
        *_whole_tensors(call, profile),
        f"for _ in range({call.runs}):",
        "    WATCHED.clear()",
        f"    kept = {reuse}(call, previous) if previous else {{}}",
        "    results = call.run(before, kept)",
        "    for name, right in expected.items():",
        "        judge(name, results[name], *right)",
    ]
    if call.dtype in HALVES:
        lines += [
            "        if excess := whole[name].excess(results[name]):",
            '            raise SystemExit(f"{name}: {excess.text}")',
        ]
    return "\n".join([*lines, 'print("conforms")', ""])


def _whole_tensors(call: Call, profile: Profile) -> list[str]:
    """The tests of a half tensor as a whole are too long to copy, so the script imports them."""
    if call.dtype not in HALVES:
        return []
    if isinstance(call.op, Chain):
        return [
            "from opspec.expected import Expected",
            "whole = {k: Expected(v, bound, dtype) for k, (dtype, v, bound) in expected.items()}",
        ]
    return [
        "from opspec.expected import expect",
        "from opspec.ops import OPS",
        "_, op, inputs, attrs, *_ = call.stages[0]",
        "arrays, grad = [call.arrays.get(name) for name in inputs], call.arrays.get('grad')",
        f"whole = expect(OPS[op], arrays, attrs, grad, {profile.accuracy!r})",
    ]


def _spec(spec: str, folder: Path) -> str:
    """An expression for the backend. A file is found from the script, so both can move together."""
    where, _, name = spec.rpartition(":")
    if not where.endswith(".py"):
        return repr(spec)
    relative = Path(os.path.relpath(Path(where).resolve(), folder.resolve())).as_posix()
    return f"str(Path(__file__).resolve().parent / {relative!r}) + {':' + name!r}"


def _call(call: Call, profile: Profile, gradients: bool) -> str:
    op, is_chain = call.op, isinstance(call.op, Chain)
    inputs = tuple(name if name in call.named else None for name in op.inputs)
    stages = op.stages if isinstance(op, Chain) else (Stage("result", op, inputs, call.attrs),)
    arrays = {k: _literal(lay_out(v, call.views.get(k))) for k, v in call.tensors.items()}
    wanted = call.wanted or [name for name in op.differentiable if name in call.named]
    by_vjp = is_chain or call.wanted is not None or op.name not in profile.gradient_methods
    fields = {
        "poison": {name: poison_for(array) for name, array in call.tensors.items()},
        "outputs": {name: stages[-1].name if name == "y" else name for name in call.results},
        "overwritten": list(op.overwrites),
        "gradients": list(wanted) if gradients and call.grad is not None else [],
        "by_vjp": by_vjp and profile.has_vjp,
        "mode": call.mode,
    }
    lines = [
        "stages=[",
        *(f"    {_stage(stage)}," for stage in stages),
        "],",
        "arrays={",
        *(f"    {name!r}: {text}," for name, text in arrays.items()),
        "},",
        *(f"{key}={value!r}," for key, value in fields.items()),
    ]
    return "\n    ".join(["Call(", *lines]) + "\n)"


def _stage(stage: Stage) -> str:
    """As the backend's method takes it, without what a later release added and is not used."""
    op, inputs = stage.op, list(stage.inputs)
    while inputs[-1] is None and op.inputs[len(inputs) - 1] in op.added:
        inputs.pop()
    attrs = ", ".join(
        f"{key}=" + (f"padding({tuple(x)}, {x.name!r})" if isinstance(x, Padding) else repr(x))
        for key, x in stage.attrs.items()
        if key not in op.added or x != op.added[key]
    )
    state = [stage.source(name) for name in op.state]
    sources = [
        key for key, name in zip(inputs, op.inputs, strict=False) if name in op.differentiable
    ]
    return f"({stage.name!r}, {op.name!r}, {inputs}, dict({attrs}), {state}, {sources})"


def _literal(view: Array) -> str:
    memory = view.base.ravel("K") if isinstance(view.base, np.ndarray) else view.ravel()
    values = np.asarray(widen(memory), "<f8")
    short = values.size <= _LISTED_VALUES
    data: Any = values.tolist() if short else base64.b85encode(zlib.compress(values.tobytes()))
    arguments = [data, view.dtype.name, view.shape]
    if view.base is not None:
        arguments += [view.strides, view.ctypes.data - memory.ctypes.data]
    return f"array({', '.join(map(repr, arguments))})"
