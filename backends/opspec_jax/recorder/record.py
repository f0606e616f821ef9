"""Record any JAX function for `opspec compare`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from opspec.spec.dtypes import FLOATS, Array, round_to
from opspec.trace import Trace
from opspec.trace.containers import leaves_of
from opspec.trace.transcript import Transcript
from opspec_jax.backend.base import keeping_float64
from opspec_jax.recorder.interpreter import Interpreter
from opspec_jax.recorder.places import Place
from opspec_jax.recorder.staging import Staged
from opspec_jax.recorder.tape import NoDerivative, Tape, Value


def record(
    function: Callable[..., Any], /, *args: Any, gradients: Any = True, **kwargs: Any
) -> Trace:
    """Run `function(*args, **kwargs)` once, forward and backward. `trace.save(path)` writes it.

    A dict that comes first holds the parameters, and so does any NNX module. Other arrays are
    inputs, and the remaining arguments are static. No argument is changed.

    gradients: True sends 1 back from a scalar output, and fixed random numbers from any other.
        False records no backward pass. Or give the incoming gradients, in the structure of the
        outputs, with None where there is none. Floating parameters and inputs get gradients.
    """
    if not callable(function):
        raise TypeError(
            f"opspec_jax.record takes a function or an NNX module, not {type(function).__name__}"
        )
    staged = Staged(function, args, kwargs)
    transcript = Transcript(f"jax {jax.__version__}")
    if staged.device.platform == "gpu":
        transcript.summary.accuracy += ["tf32", "winograd", "fft"]  # XLA's and cuDNN's defaults
    tape = Tape(transcript)
    on_device = [leaf.array for leaf in staged.leaves if isinstance(leaf.array, jax.Array)]
    with keeping_float64(on_device), jax.default_device(staged.device):
        jaxpr = staged.jaxpr()
        leaves = [
            tape.leaf(x.kind, x.array, x.name, x.is_trained and gradients is not False)
            for x in staged.leaves
        ]
        results = Interpreter(tape).run(jaxpr, leaves, Place())
        # A literal has no elements in the trace until a step reads it.
        results = [x if x.symbol or x.number is None else tape.constant(x.array) for x in results]
        outputs = dict(zip(staged.outputs, results, strict=True))
        nodes = {
            name: transcript.output(symbol, name, value.followed)
            for name, value in outputs.items()
            if (symbol := value.spelled())
        }
        unseen = [*staged.unseen, *(name for name in outputs if name not in nodes)]
        transcript.summary.unseen += unseen
        if gradients is False:
            return transcript.trace
        seen = {name: outputs[name] for name in nodes}
        seeds = _drawn(seen) if gradients is True else _given(seen, gradients)
        try:
            tape.backward([(outputs[name], seed) for name, seed in seeds.items()], leaves)
        except NoDerivative as error:
            if gradients is not True:
                raise
            warnings.warn(f"the trace has no gradients: {error}", stacklevel=2)
            return record(function, *args, gradients=False, **kwargs)
    for name, seed in seeds.items():
        nodes[name].grad = transcript.graph.spool.add(seed)
    return transcript.trace


def _drawn(outputs: dict[str, Value]) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {
        name: round_to(random.standard_normal(y.shape) if y.shape else 1, y.dtype)
        for name, y in outputs.items()
        if y.followed
    }


def _given(outputs: dict[str, Value], gradients: Any) -> dict[str, Array]:
    seeds = {}
    for name, grad, _ in leaves_of(gradients):
        y = outputs.get(name)
        if grad is None or (y is not None and y.dtype not in FLOATS):
            continue
        if y is None or np.shape(grad) != y.shape:
            raise ValueError(
                f"the gradient {name!r} of shape {list(np.shape(grad))} fits no output: "
                f"they are {_described(list(outputs.items()))}"
            )
        seeds[name] = round_to(grad, y.dtype)
    return seeds


def _described(outputs: Sequence[tuple[str, Value]]) -> str:
    return ", ".join(f"{name!r} of shape {list(y.shape)}" for name, y in outputs) or "none"
