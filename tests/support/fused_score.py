"""Score `assert_matches` beside two fixed rules. From tests/: python -m support.fused_score"""

import argparse
import importlib
import itertools
from collections import Counter

import numpy as np

from opspec.adapter_kit.matching import Matching
from opspec.spec.dtypes import FORMATS, widen
from opspec_conformance import assert_matches

# The defaults of `torch.testing.assert_close`: (rtol, atol).
CLOSE = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)}
CLOSE |= {"float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}
# Paddle's CPU build has no half-precision arithmetic.
DTYPES = {"torch": tuple(CLOSE), "jax": tuple(CLOSE), "paddle": ("float32", "float64")}


def arrays_of(kernel, reference, tensors):
    return {name: widen(x) for name, x in Matching(kernel, reference, tensors).arrays.items()}


def verdicts(problem, kernel, tensors, dtype, plain, exact):
    """Each rule's complaint or None, and the kernel's largest relative error in roundings."""
    got, (rtol, atol) = arrays_of(kernel, problem.reference, tensors), CLOSE[dtype]
    found = dict.fromkeys(("assert_close", "three times", "assert_matches"))
    for name, x in got.items():
        if not np.allclose(x, plain[name], rtol, atol):
            found["assert_close"] = name
        if not np.abs(x - exact[name]).max() <= 3 * np.abs(plain[name] - exact[name]).max():
            found["three times"] = name
    try:
        assert_matches(kernel, problem.reference, *tensors)
    except AssertionError as error:
        found["assert_matches"] = str(error)
    sizes = (np.linalg.norm(got[n] - x) / (np.linalg.norm(x) or 1) for n, x in exact.items())
    return found, max(sizes) / FORMATS[dtype].u


def score(problem, dtype, seed, counts):
    tensors = problem.tensors(dtype, seed)
    matching = Matching(problem.reference, problem.reference, tensors)
    plain, exact = {n: widen(x) for n, x in matching.arrays.items()}, matching.in_float64()
    title = f"{problem.framework} {problem.name}, {dtype}, seed {seed}"
    for name, kernel in problem.correct.items():
        found, _ = verdicts(problem, kernel, tensors, dtype, plain, exact)
        counts.update((dtype, "correct", rule) for rule in ("all", *filter(found.get, found)))
        if found["assert_matches"]:
            print(f"ALARM {title}, {name}: {found['assert_matches']}", flush=True)
    for name, kernel in problem.faulty.items() if seed == 0 else ():
        found, size = verdicts(problem, kernel, tensors, dtype, plain, exact)
        if (found["assert_matches"] or "undecided").startswith("undecided"):
            found["assert_matches"] = None
            print(f"MISS {title}, {name}: {size:.1f} roundings", flush=True)
        missed = ["all", *(rule for rule in found if not found[rule])]
        counts.update((dtype, "faulty", rule) for rule in missed)
        counts.update((dtype, "faulty, over 4 roundings", rule) for rule in missed if size > 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", nargs="+", default=list(DTYPES))
    parser.add_argument("--dtype", nargs="+", default=list(CLOSE))
    parser.add_argument("--problem", default="", help="a part of its name")
    parser.add_argument("--seeds", type=int, default=20, help="for the correct kernels")
    options, counts = parser.parse_args(), Counter()
    for framework in options.framework:
        problems = importlib.import_module(f"support.fused_{framework}").PROBLEMS
        problems = [problem for problem in problems if options.problem in problem.name]
        dtypes = [dtype for dtype in options.dtype if dtype in DTYPES[framework]]
        for dtype, problem, seed in itertools.product(dtypes, problems, range(options.seeds)):
            score(problem, dtype, seed, counts)
    print("dtype | kernels | runs | wrong verdicts of assert_close | three times | assert_matches")
    for dtype, kind in sorted({key[:2] for key in counts}):
        rules = ("all", "assert_close", "three times", "assert_matches")
        print(dtype, kind, *(counts[dtype, kind, rule] for rule in rules), sep=" | ")


if __name__ == "__main__":
    main()
