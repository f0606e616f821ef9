"""Score `assert_matches` beside two fixed rules. From tests/: python -m support.fused_score"""

import argparse
import importlib
import itertools
from collections import Counter

import numpy as np

from opspec.adapter_kit.matching import Reference
from opspec.spec.dtypes import FORMATS, widen

# The defaults of `torch.testing.assert_close`: (rtol, atol).
CLOSE = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)}
CLOSE |= {"float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}
# Paddle's CPU build has no half-precision arithmetic.
DTYPES = {"torch": tuple(CLOSE), "jax": tuple(CLOSE), "paddle": ("float32", "float64")}


def complaints(reference, trial, found, dtype):
    """Whether each rule fails the kernel. An undecided result counts as neither verdict."""
    (rtol, atol), exact = CLOSE[dtype], reference.in_float64
    pairs = [(widen(x), widen(reference.arrays[n]), exact[n]) for n, x in trial.arrays.items()]
    return {
        "assert_close": not all(np.allclose(x, plain, rtol, atol) for x, plain, _ in pairs),
        "three times": not all(
            np.abs(x - right).max() <= 3 * np.abs(plain - right).max() for x, plain, right in pairs
        ),
        "assert_matches": bool(found.faults) or (None if found.undecided else False),
    }


def roundings(reference, trial, dtype):
    """The largest of its tensors' relative errors, in the norm."""
    pairs = ((widen(trial.arrays[name]), x) for name, x in reference.in_float64.items())
    errors = (np.linalg.norm(got - x) / (np.linalg.norm(x) or 1) for got, x in pairs)
    return max(errors) / FORMATS[dtype].u


def score(problem, dtype, seed, counts):
    """The kernels share one bound, which is the one that `assert_matches` would give each."""
    reference = Reference(problem.reference, problem.tensors(dtype, seed))
    kernels = [(name, kernel, False) for name, kernel in problem.correct.items()]
    kernels += [(name, kernel, True) for name, kernel in problem.faulty.items() if seed == 0]
    trials = [reference.tried(kernel) for _, kernel, _ in kernels]
    results = zip(kernels, trials, reference.findings(trials), strict=True)
    for (name, _, is_faulty), trial, found in results:
        verdicts, size = (
            complaints(reference, trial, found, dtype),
            roundings(reference, trial, dtype),
        )
        wrong = ["all", *(rule for rule, fails in verdicts.items() if fails is not is_faulty)]
        kinds = (
            ["faulty", *["faulty, over 4 roundings"] * int(size > 4)] if is_faulty else ["correct"]
        )
        counts.update(itertools.product([dtype], kinds, wrong))
        if "assert_matches" in wrong:
            title = f"{problem.framework} {problem.name}, {name}, {dtype}, seed {seed}"
            what = f"missed, at {size:.1f} roundings" if is_faulty else "failed"
            print(f"{title}: {what} {found.faults or found.undecided or ''}", flush=True)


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
