"""`Ops`: a backend behind the spec's rules."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opspec.errors import SpecError, Unsupported, unknown_name
from opspec.ops import OPS
from opspec.runtime import tape
from opspec.runtime.backend import Backend
from opspec.runtime.frameworks import framework_of, is_traced
from opspec.runtime.methods import op_forward, op_gradients
from opspec.runtime.op_methods import OpMethods
from opspec.runtime.sgd import sgd_step
from opspec.runtime.trees import leaves
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.op import Attrs, Op, TensorInfo

_MAX_REMEMBERED = 4096


class Ops(OpMethods):
    """Every op as a method, plus gradients, compilation and SGD. `opspec.load` returns one."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._repeats: dict[bytes, Callable[..., Any]] = {}  # valid calls, by fingerprint

    def __repr__(self) -> str:
        return f"<opspec.Ops {self.name!r}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_repeats"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _repeats={})

    @property
    def name(self) -> str:
        return self.backend.name

    def from_numpy(self, array: Array) -> Any:
        """The backend's tensor for a NumPy array, in the same dtype."""
        array = np.asarray(array)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return self.backend.from_numpy(array)

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(self.backend.to_numpy(tape.untracked(tensor)))

    def value_and_grad(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Differentiate `function` by its first argument, a dict of tensors.

        The new function returns `(result, gradients)`. The result is a scalar loss, or a tuple
        that starts with one; the rest of it, running statistics for instance, is passed through.
        """

        def loss_and_extras(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            result = function(*args, **kwargs)
            loss, extras = (result[0], result[1:]) if isinstance(result, tuple) else (result, None)
            shape = self.backend.describe(tape.untracked(loss)).shape
            if shape != ():
                raise SpecError(f"value_and_grad: the loss is a scalar; got shape {shape}")
            return loss, extras

        own = getattr(self.backend, "value_and_grad", None)
        run = own(loss_and_extras) if own else tape.value_and_grad(self.backend, loss_and_extras)

        def differentiated(parameters: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            for leaf in leaves(parameters):
                if not self._accepts(leaf) or self.backend.describe(leaf).dtype not in FLOATS:
                    raise SpecError(
                        "value_and_grad: the first argument holds only floating tensors of the "
                        "backend's framework"
                    )
            (loss, extras), gradients = run(parameters, *args, **kwargs)
            return (loss if extras is None else (loss, *extras)), gradients

        return differentiated

    def gradients(self, op: str, grad: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """One op's gradients for the incoming `grad`, one for each differentiable input."""
        spec = OPS.find(op)
        tensors, attrs = spec.arguments(*args, **kwargs)
        spec = spec.taking(len(tensors))
        check_frameworks(spec, tensors, self._accepts)
        infos = [None if tensor is None else self.backend.describe(tensor) for tensor in tensors]
        return op_gradients(self.backend, spec, grad, tensors, spec.check(*infos, **attrs))

    def compile(self, function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
        """`function` in graph mode. `mode` is one of `backend.graph_modes`.

        A backend with no graph mode, such as `numpy`, returns the function itself.
        """
        own = getattr(self.backend, "compile", None)
        if mode is None:
            compiled: Callable[..., Any] = own(function) if own else function
        elif own is None or not self.backend.graph_modes:
            raise Unsupported(f"backend {self.name!r} has no named graph modes; got {mode!r}")
        elif mode not in self.backend.graph_modes:
            raise SpecError(f"compile: {unknown_name('mode', mode, self.backend.graph_modes)}")
        else:
            compiled = own(function, mode=mode)
        return compiled

    def sgd_step(
        self,
        parameters: dict[str, Any],
        gradients: dict[str, Any],
        velocity: dict[str, Any] | None = None,
        *,
        lr: Any,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """One step of `torch.optim.SGD`. Returns the new parameters and the new velocity."""
        with self.backend.scope(*parameters.values()):
            return sgd_step(parameters, gradients, velocity, lr, momentum, weight_decay, nesterov)

    def _accepts(self, tensor: Any) -> bool:
        if self.backend.framework is not None:
            return framework_of(tensor) == self.backend.framework
        return not isinstance(tensor, (type(None), int, str)) and type(tensor) is not float

    def _call(self, op: Op, tensors: tuple[Any, ...], attrs: Attrs) -> Any:
        key = self.backend._fingerprint(tensors, (op.name, attrs))
        if key is not None and (repeat := self._repeats.get(key)) is not None:
            return repeat(*tensors)
        op = op.taking(len(tensors))
        values = tuple(tape.untracked(tensor) for tensor in tensors)
        check_frameworks(op, values, self._accepts)
        tracked = any(isinstance(tensor, tape.Tracked) for tensor in tensors)
        if not tracked:
            tensors = values = self.backend.autocast(op.name, values)
        infos = [None if value is None else self.backend.describe(value) for value in values]
        attrs = op.check(*infos, **attrs)
        indices = [values[op.inputs.index(name)] for name in op.indices]
        if all(x is None or (framework_of(x) is not None and not is_traced(x)) for x in indices):
            op.check_values(*values)
        result = self._run(op, tensors, attrs, infos)
        if key is not None and not indices and not op.takes[-1].variadic:
            # In this frame, as Paddle's translator may take up another and cannot read the key.
            if len(self._repeats) >= _MAX_REMEMBERED:
                self._repeats.clear()
            self._repeats[key] = self._repeater(op, tensors, attrs)
        return result

    def _repeater(self, op: Op, tensors: tuple[Any, ...], attrs: Attrs) -> Callable[..., Any]:
        backend = self.backend
        shortcut = backend._shortcut(op.name, tensors, attrs)
        return shortcut or (lambda *later: op_forward(backend, op, later, attrs))

    def _run(
        self, op: Op, tensors: Sequence[Any], attrs: Attrs, infos: Sequence[TensorInfo | None]
    ) -> Any:
        """Run a valid call."""
        if (dtype := op.working_dtype(infos)) not in self.backend.dtypes:
            raise Unsupported(f"backend {self.name!r} does not declare {dtype}")
        if any(isinstance(tensor, tape.Tracked) for tensor in tensors):
            return tape.record(self.backend, op, tensors, attrs)
        return op_forward(self.backend, op, tensors, attrs)


def check_frameworks(op: Op, tensors: Sequence[Any], accepts: Callable[[Any], bool]) -> None:
    for name, tensor in zip(op.inputs, tensors, strict=True):
        if not (accepts(tensor) or (tensor is None and name in op.optional)):
            kinds = {
                key: framework_of(value) or type(value).__name__
                for key, value in zip(op.inputs, tensors, strict=True)
                if value is not None or key == name
            }
            op.refuse("tensor", **kinds)
