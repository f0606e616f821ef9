"""Record a model in each precision. Run by hand, this audits every architecture:

PYTHONPATH=tests python -m support.architecture_runs [NAME ...]
"""

import sys
from collections import Counter

import torch

import opspec_torch
from opspec.trace.containers import leaves_of
from opspec_conformance.engine.outcome import Status
from support.architectures import MAIN, OTHERS
from support.recorded import opened, outcomes, replay_gaps

MODES = ("float32", "bfloat16", "autocast", "inference")


def record(build, mode):
    """A training pass, or in the mode "inference" a float32 pass with no gradients."""
    torch.manual_seed(0)
    model, inputs = build()
    model.train(mode != "inference")
    if mode == "bfloat16":
        model.bfloat16()
        inputs = {
            key: x.bfloat16() if torch.is_tensor(x) and x.is_floating_point() else x
            for key, x in inputs.items()
        }
    with opspec_torch.record(model) as trace, torch.inference_mode(mode == "inference"):
        with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
            result = model(**inputs)
        if mode != "inference":
            y = next(leaves_of(result)).value
            y.backward(torch.randn_like(y))
    return trace


def describe(trace, replays):
    with opened(trace) as file:
        judged = list(outcomes(file, accept=["narrow-sums"]))
        gaps = replay_gaps(file) if replays else {}
        lines = [f"{len(judged)} calls, outside {file.summary.outside}"]
        lines[0] += f", unseen {file.summary.unseen}" * bool(file.summary.unseen)
    idle = Counter(node.title for node, one in judged if one.status is Status.VACUOUS)
    lines[0] += f", proving nothing {dict(idle)}" * bool(idle)
    narrow = sorted({node.title for node, one in judged if one.accepted})
    lines[0] += f", narrow sums in {narrow}" * bool(narrow)
    faults = {(node.title, one.diagnosis): one for node, one in judged if one.is_bad}
    lines += [f"{name} {cause}: {one.message[:200]}" for (name, cause), one in faults.items()]
    lines += [f"replayed, {name} is off by {x:.2g}" for name, x in gaps.items() if x > 1e-3][:3]
    return "\n    ".join(lines)


if __name__ == "__main__":
    for name, build in (MAIN | OTHERS).items():
        for mode in MODES if name in sys.argv[1:] or not sys.argv[1:] else ():
            found = describe(record(build, mode), mode in ("float32", "inference"))
            print(f"{name}, {mode}: {found}", flush=True)
