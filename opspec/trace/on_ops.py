"""Record the calls that go through `Ops`, on any backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from opspec.runtime.backend import Backend
from opspec.runtime.frameworks import framework_of, is_traced
from opspec.runtime.frontend import Ops
from opspec.runtime.tape import untracked
from opspec.spec.dtypes import Array
from opspec.spec.op import Attrs, Op, TensorInfo
from opspec.trace.calls import Summary
from opspec.trace.recording import Gradients, Recording, Sighting, replaced
from opspec.trace.tensors import alias, tapped, to_array
from opspec.trace.writer import Spool, Trace


@contextmanager
def record(ops: Ops, parameters: Mapping[str, Any] | None = None) -> Iterator[Trace]:
    """Record each call of an op on the backend of `ops`, and its gradients if they are taken.

    With `parameters`, a call that takes `parameters["stem.weight"]` is named "stem".
    """
    if not isinstance(ops, Ops):
        raise TypeError(
            f"opspec.record takes what opspec.load returns, not {type(ops).__name__}; record a "
            "framework's own model with its adapter, as in opspec_<framework>.record"
        )

    def read(tensor: Any) -> Array | None:
        if framework_of(untracked(tensor)) is None:  # a backend with a tensor type of its own
            return ops.to_numpy(tensor)
        return to_array(tensor)

    recording = Recording(Summary(ops.name, list(ops.backend.accuracy)), read)
    recording.layers_by_weight = _layers_by_weight(recording, parameters or {})
    try:
        with watch_ops(recording, lambda backend: backend.name == ops.name):
            yield recording.trace
    finally:
        recording.open = False


def watch_ops(
    recording: Recording, wanted: Callable[[Backend], bool]
) -> AbstractContextManager[None]:
    original = Ops._run

    def run(
        ops: Ops, op: Op, tensors: Sequence[Any], attrs: Attrs, infos: Sequence[TensorInfo | None]
    ) -> Any:
        if not recording.listening or not wanted(ops.backend):
            return original(ops, op, tensors, attrs, infos)
        with recording.paused():
            if any(is_traced(tensor) and to_array(tensor) is None for tensor in tensors):
                recording.summary.traced += 1
                return original(ops, op, tensors, attrs, infos)
            gradients: Gradients | None = None

            def listen(name: str, grad: Any) -> None:
                if gradients is not None:
                    gradients.outgoing(name, grad)

            arguments = [
                tapped(alias(tensor, copy=name in op.overwrites), partial(listen, name))
                if name in op.differentiable
                else tensor
                for name, tensor in zip(op.inputs, tensors, strict=True)
            ]
            sighting = Sighting(op.name, tuple(tensors), attrs)
            seen = recording.see(sighting, op.name)
            result = original(ops, op, arguments, attrs, infos)
            if seen is None or (gradients := recording.observe(sighting, seen, result)) is None:
                return result
            y, *others = op.name_outputs(result).values()
            y = tapped(y, gradients.incoming)
            return (y, *others) if others else y

    return replaced(Ops, "_run", run)


def _layers_by_weight(recording: Recording, parameters: Mapping[str, Any]) -> dict[str | None, str]:
    """Weights are known by their elements, so layers with equal weights stay unnamed."""
    owners: dict[str | None, set[str]] = {}
    for key, array in _named_arrays(recording, parameters, ""):
        owners.setdefault(Spool.identify(array).id, set()).add(key.rpartition(".")[0] or key)
    return {weight: layers.pop() for weight, layers in owners.items() if len(layers) == 1}


def _named_arrays(recording: Recording, tree: Any, path: str) -> Iterator[tuple[str, Array]]:
    if isinstance(tree, (Mapping, list, tuple)):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _named_arrays(recording, value, f"{path}.{key}" if path else str(key))
    elif tree is not None and (array := recording.to_array(tree)) is not None:
        yield path, array
