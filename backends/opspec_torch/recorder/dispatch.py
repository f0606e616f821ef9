"""Record the ATen calls that make up whatever is not one op."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils import _python_dispatch as modes
from torch.utils._pytree import tree_map_only

from opspec.errors import SpecError
from opspec.graph.spelling import NotSpelled
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering.given import Given, by_rule
from opspec.spec.dtypes import Array
from opspec.spec.op import TensorInfo
from opspec.trace.calls import RANDOM
from opspec.trace.recording import Recording, Seen
from opspec.trace.tensors import to_array
from opspec_torch.backend.arrays import dtype_name
from opspec_torch.recorder.aten import fused, pairs, spelling
from opspec_torch.recorder.aten.call import FILLS, RULES, VIEWS, name_of, named_arguments
from opspec_torch.recorder.aten.spelling import Mode, tensors_in, written_names
from opspec_torch.recorder.gradients import Listener

aten = torch.ops.aten
_DRAWS: tuple[str, ...] = ("rand", "normal", "uniform", "bernoulli", "multinomial", "binomial")
_DRAWS += ("exponential", "geometric", "poisson", "cauchy", "log_normal", "native_dropout")


def read(tensor: Any) -> Array | None:
    """Nested sequences are read as their padding with zeros, and complex numbers as pairs."""
    if _holds_sequences(tensor):
        tensor = torch.nested.to_padded_tensor(tensor.detach(), 0.0)
    elif _is_complex(tensor):
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    elif isinstance(tensor, Tensor) and tensor._is_zerotensor():  # it has no memory
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    return to_array(tensor)


def _is_complex(tensor: Any) -> bool:
    plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return plain and tensor.is_complex()


def _holds_sequences(tensor: Any) -> bool:
    nested = isinstance(tensor, Tensor) and tensor.is_nested
    return nested and tensor.layout == torch.strided and tensor.dim() == 3


def declare_accuracy(recording: Recording, op: str, x: Tensor) -> None:
    backends: Any = torch.backends
    convolves = op in ("conv2d", "conv_transpose2d")
    if x.is_cuda and (convolves or op in ("linear", "matmul")):
        settings = backends.cudnn.conv if convolves else backends.cuda.matmul
        recording.declare(*["tf32"] * (settings.fp32_precision == "tf32"))
        recording.declare(*["winograd", "fft"] * convolves)


class Dispatcher(Mode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        # What to call the function that is running, where its operators' names would say less.
        self.function = ""
        self._waiting: list[Callable[[], None]] = []

    @contextmanager
    def absent(self) -> Iterator[None]:
        """Under any dispatch mode, some functions choose other kernels."""
        with self.recording.paused():
            if modes._get_current_dispatch_mode() is self:
                with modes._pop_mode_temporarily():
                    yield
            else:
                yield

    def settle(self) -> None:
        """A result gets its autograd node only after its call has left this mode."""
        waiting, self._waiting = self._waiting, []
        for listen in waiting:
            listen()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recording = kwargs or {}, self.recording
        tensors = tensors_in((args, kwargs))
        if not recording.listening or any(map(is_lazy, tensors)) or func.namespace == "profiler":
            return func(*args, **kwargs)
        if spelling.is_composite(func) and not any(x.is_nested for x in tensors):
            with self:  # inference mode hands these over whole
                return spelling.run_composite(func, args, kwargs)
        with recording.paused(), torch._C.DisableTorchFunction():
            self.settle()
            run = partial(func, *args, **kwargs)
            if not recording.concerns(tensors):
                return run()
            call = _Call(recording, func, named_arguments(func, args, kwargs), self.function)
            if func is aten._local_scalar_dense.default:
                recording.escaped("item", args[0])
                return run()
            if call.only_moves:
                return call.move(run)
            result = call.compute(run)
            self._waiting = call.listeners
            return result


class _Call:
    def __init__(
        self, recording: Recording, func: Any, arguments: Mapping[str, Any], function: str
    ) -> None:
        self._recording, self._func, self._arguments = recording, func, arguments
        self._name = name_of(func)
        self._function = function or self._name
        self._written = tensors_in([arguments[name] for name in written_names(func)])
        self._is_random = torch.Tag.nondeterministic_seeded in func.tags
        # What computes with its draws, as a recurrent layer with dropout does, is more than one.
        self._is_random &= self._name.startswith(_DRAWS)
        self._unread = {x.name for x in func._schema.arguments if x.is_out}
        if self._name in FILLS or (self._is_random and self._is_like_self):
            self._unread.add("self")
        self._tensors = {
            name if isinstance(value, Tensor) else f"{name}{number}": tensor
            for name, value in arguments.items()
            for number, tensor in enumerate(tensors_in(value) if name not in self._unread else ())
        }
        self.listeners: list[Callable[[], None]] = []

    @property
    def _is_like_self(self) -> bool:
        return self._name.endswith("_like") or self._func.overloadpacket.__name__.endswith("_")

    @property
    def only_moves(self) -> bool:
        tensors = tensors_in(dict(self._arguments))
        views = self._func.is_view or torch.Tag.inplace_view in self._func.tags
        moving = views or self._name in VIEWS or self._name in FILLS or not self._tensors
        plain = not self._is_random and not any(x.is_nested for x in tensors)
        return moving and plain and len(self._tensors) <= 1

    def move(self, run: Callable[[], Any]) -> Any:
        """A view, a copy or a constant. It is checked once a call takes it."""
        source = next(iter(self._tensors.values()), None)
        symbol = None if source is None else self._recording.values.unread(source)
        result = run()
        results = tensors_in(result)
        try:
            if not results or (source is not None and symbol is None):
                raise NotSpelled
            symbols = self._moved(source, symbol, results)
            writes = bool(self._written) and torch.Tag.inplace_view not in self._func.tags
            self._recording.moved(
                self._function, source, zip(results, symbols, strict=True), writes
            )
        except (NotSpelled, SpecError):
            if results and source is not None and results[0] is not source:
                Seen(self._recording, self._function, self._tensors).opaque(results, self._attrs)
        return result

    def _moved(self, source: Any, symbol: Symbol | None, results: list[Tensor]) -> list[Symbol]:
        if source is not None and any(map(_is_complex, (source, *results))):
            return self._on_pairs(dict.fromkeys(self._tensors, symbol), results, {})
        # An empty tensor is what its memory happens to hold, which a later call may read.
        if self._name in RULES and "empty" not in self._name and not _is_complex(results[0]):
            given = self._given(dict.fromkeys(self._tensors, symbol))
            return by_rule(RULES[self._name], Given(given, list(map(_info, results))))
        if symbol is not None and self._func.is_view:
            return spelling.by_strides(symbol, source, results)
        arrays = [array for x in results if symbol is None and (array := read(x)) is not None]
        if len(arrays) < len(results):
            raise NotSpelled
        return [constant(array.copy()) for array in arrays]

    def compute(self, run: Callable[[], Any]) -> Any:
        recording = self._recording
        seen = Seen(recording, self._function, self._tensors, self._written)
        listener, facts = Listener(self._tensors, has_node=True), self._facts()
        result = run()
        results = tensors_in(result) or self._written
        if self._name == "native_dropout" and seen.is_readable:
            self._dropout(seen, *results)
        elif self._is_random:
            seen.opaque(results, self._attrs, RANDOM)
        elif results:
            try:
                found = seen.computed(
                    list(zip(results, self._spell(seen, results, facts), strict=True))
                )
            except (NotSpelled, SpecError):
                seen.opaque(results, self._attrs)
                return result
            for y, gradients in zip(results, found, strict=True):
                if gradients is not None:
                    seen.update_state(gradients)
                    declare_accuracy(recording, gradients.node.op, y)
                    self.listeners.append(partial(listener.listen, y, gradients))
        return result

    def _spell(self, seen: Seen, results: list[Tensor], facts: dict[str, Any]) -> list[Any]:
        nested = any(x.is_nested for x in (*self._tensors.values(), *results))
        if not seen.is_readable or (nested and self._name not in fused.ON_NESTED):
            raise NotSpelled
        if any(map(_is_complex, (*self._tensors.values(), *results))):
            return self._on_pairs(seen.arguments, results, facts)
        given, infos = self._given(seen.arguments), list(map(_info, results))
        if self._name in RULES:
            return by_rule(RULES[self._name], Given(given | facts, infos))
        outs = {name: tree_map_only(Tensor, _info, self._arguments[name]) for name in self._unread}
        return spelling.by_decomposition(self._func, given | outs, infos)

    def _on_pairs(
        self, symbols: Mapping[str, Symbol | None], results: list[Tensor], facts: dict[str, Any]
    ) -> list[Any]:
        if self._name not in pairs.RULES:
            raise NotSpelled
        facts = facts | {"complex": [name for name, x in self._tensors.items() if _is_complex(x)]}
        given = Given(self._given(symbols) | facts, list(map(_info, results)))
        return by_rule(pairs.RULES[self._name], given)

    def _dropout(self, seen: Seen, y: Tensor, kept: Tensor) -> None:
        """A GPU draws the mask and applies it in one kernel."""
        Seen(self._recording, self._function, {}).opaque([kept], self._attrs, RANDOM)
        both = Seen(self._recording, self._function, self._tensors | {"kept": kept})
        p = self._arguments["p"] if self._arguments["train"] is not False else 0.0
        scaled = apply("mul", both.arguments["input"], 1 / (1 - p) if p < 1 else 0.0)
        both.computed([(y, apply("where", both.arguments["kept"], scaled, 0.0))])

    def _given(self, symbols: Mapping[str, Symbol | None]) -> dict[str, Any]:
        remaining = iter(symbols.values())
        return {
            name: None
            if name in self._unread
            else tree_map_only(Tensor, lambda _: next(remaining), x)
            for name, x in self._arguments.items()
        }

    def _facts(self) -> dict[str, Any]:
        """What a rule needs to know of the tensors' values."""
        first, indices = next(iter(self._tensors.values()), None), self._arguments.get("indices")
        if first is not None and _holds_sequences(first):
            lengths = first._nested_tensor_size()[:, 0].numpy()
            return {"present": constant(np.arange(lengths.max()) < lengths[:, None])}
        if (ends := self._arguments.get("offs")) is not None:
            return {"ends": ends.tolist()}
        if self._name == "histc" and first is not None:
            return {"is_whole": bool((first % 1 == 0).all())}
        if isinstance(indices, (list, tuple)):
            return {"counts": [x if x is None else int(x.count_nonzero()) for x in indices]}
        return {}

    @property
    def _attrs(self) -> dict[str, Any]:
        given = self._arguments.items()
        return {name: str(x) for name, x in given if x is not None and not tensors_in(x)}


def _info(tensor: Tensor) -> TensorInfo:
    if tensor.is_nested:
        if (array := read(tensor)) is None:
            raise NotSpelled
        return TensorInfo(array.shape, dtype_name(tensor))
    if tensor.is_complex():
        return TensorInfo((*tensor.shape, 2), str(tensor.dtype.to_real()).removeprefix("torch."))
    return TensorInfo(tuple(tensor.shape), dtype_name(tensor))
