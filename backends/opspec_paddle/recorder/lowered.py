"""Record a call of a kernel that is not one op."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from opspec.errors import SpecError
from opspec.graph.spelling import NotSpelled
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering.given import Given, by_rule
from opspec.runtime.frameworks import is_followed
from opspec.spec.op import TensorInfo
from opspec.trace.calls import RANDOM
from opspec.trace.recording import Gradients, Recording, Seen
from opspec_paddle.backend.arrays import dtype_name
from opspec_paddle.recorder.gradients import overheard
from opspec_paddle.recorder.kernels import activations, arithmetic, layers, moves, sampling

KERNELS = arithmetic.KERNELS | moves.KERNELS | layers.KERNELS | sampling.KERNELS
KERNELS |= activations.KERNELS
_DRAWS = ("uniform", "gaussian", "rand", "bernoulli", "multinomial", "poisson")
# Their tensors give only a size or a number.
_MAKERS = ("shape", "shape64", "numel", "full", "arange", "linspace", "eye", "empty", "empty_like")


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_mapped(x, change) for x in value)
    if isinstance(value, slice):
        ends = value.start, value.stop, value.step
        return slice(*(int(end) if isinstance(end, Tensor) else end for end in ends))
    return change(value) if isinstance(value, Tensor) else value


class Lowered:
    """`name` is the kernel's, and `function` is what the trace calls it."""

    def __init__(
        self,
        recording: Recording,
        name: str,
        function: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._recording, self._function, self._args, self._kwargs = (
            recording,
            function,
            args,
            kwargs,
        )
        in_place = name.endswith("_") and not name.endswith("__")
        self._name = name[:-1] if in_place and name not in KERNELS else name
        written = args[:1] if in_place or name == "_setitem_dygraph" else kwargs.get("out")
        written = args[1:2] if name == "assign_out_" else written
        self._written = list(tensors_in(written))
        self._kernel = KERNELS.get(self._name)
        try:
            self._arguments = self._kernel.bind(args, kwargs) if self._kernel else {}
        except NotSpelled:
            self._kernel = None
        if self._kernel is None:
            self._arguments = {f"argument{n}": x for n, x in enumerate(args)} | dict(kwargs)
        self._plain = self._kernel.plain if self._kernel else {"out"}
        self._tensors = {
            key if isinstance(value, Tensor) else f"{key}_{number}": tensor
            for key, value in self._arguments.items()
            for number, tensor in enumerate(() if key in self._plain else tensors_in(value))
        }

    def record(self, original: Callable[..., Any], taken: Callable[[Tensor], Tensor]) -> Any:
        """`taken` is what `original` does to each tensor before the kernel gets it."""
        run = partial(original, *self._args, **self._kwargs)
        if self._name == "dropout":
            return self._dropout(original)
        if self._name.startswith(_DRAWS):
            odds = self._name in ("bernoulli", "multinomial", "poisson")
            seen = Seen(
                self._recording, self._function, self._tensors if odds else {}, self._written
            )
            seen.opaque(tensors_in(result := run()), None, RANDOM)
            return result
        if self._name in _MAKERS or (self._kernel is None and not self._tensors):
            return self._make(run)
        if self._kernel and self._kernel.only_moves and len(self._tensors) <= 1:
            return self._move(run)
        return self._compute(original, taken)

    def _make(self, run: Callable[[], Any]) -> Any:
        result, recording = run(), self._recording
        for tensor in tensors_in(result):
            if (array := recording.to_array(tensor)) is not None:
                made = [(tensor, constant(array.copy()))]
                recording.moved(self._function, None, made, bool(self._written))
        return result

    def _move(self, run: Callable[[], Any]) -> Any:
        source = next(iter(self._tensors.values()), None)
        symbol = None if source is None else self._recording.values.unread(source)
        result = run()
        results = self._written or list(tensors_in(result))
        try:
            if source is not None and symbol is None:
                raise NotSpelled
            symbols = self._spell(dict.fromkeys(self._tensors, symbol), results)
            writes = bool(self._written) and self._written[0] is not source
            pairs = zip(results, symbols, strict=True)
            self._recording.moved(self._function, source, pairs, writes)
        except (NotSpelled, SpecError):
            if results and source is not None and results[0] is not source:
                Seen(self._recording, self._function, self._tensors).opaque(results)
        return result

    def _compute(self, original: Callable[..., Any], taken: Callable[[Tensor], Tensor]) -> Any:
        seen = Seen(self._recording, self._function, self._tensors, self._written)
        found: list[Gradients | None] = []
        names = list(self._tensors.items())

        def pass_on(name: str, grad: Tensor) -> None:
            if len(heard := [one for one in found if one and one.node.grad]) == 1:
                heard[0].outgoing(name, grad)

        def own(tensor: Tensor) -> Tensor:
            at = next((n for n, (_, other) in enumerate(names) if other is tensor), None)
            if at is None or self._written or self._kernel is None or self._name in ("rnn", "cast"):
                return tensor
            return overheard(taken(tensor), partial(pass_on, names.pop(at)[0]))

        facts: dict[str, Any] = {
            "counts": [_count(x) for x in tensors_in(self._arguments.get("indices"))]
        }
        if self._kernel and self._kernel.rule is moves.as_shown:
            facts["places"] = self._places(original)
        keywords = {key: _mapped(value, own) for key, value in self._kwargs.items()}
        result = original(*_mapped(self._args, own), **keywords)
        results = [y for y in self._written or tensors_in(result) if _has_data(y)]
        try:
            if not seen.is_readable:
                raise NotSpelled
            symbols = self._spell(seen.arguments, results, facts)
            found += seen.computed(list(zip(results, symbols, strict=True)))
        except (NotSpelled, SpecError):
            plain = {key: x for key, x in self._arguments.items() if not list(tensors_in(x))}
            if results:
                seen.opaque(results, {key: str(x) for key, x in plain.items() if x is not None})
        followed = [
            (y, one) for y, one in zip(results, found, strict=False) if one and is_followed(y)
        ]
        if len(followed) == 1 or self._name == "cross_entropy_with_softmax":
            for y, gradients in followed[-1:]:
                y.register_hook(gradients.incoming)
        return result

    def _places(self, original: Callable[..., Any]) -> Symbol:
        """Where a kernel that only moves data puts each element, from a run on their numbers."""
        x = next(iter(self._tensors.values()))
        numbers = paddle.arange(1, x.size + 1, dtype="float64").reshape(x.shape)
        args, kwargs = list(self._args), dict(self._kwargs)
        keywords = {key: numbers if value is x else value for key, value in kwargs.items()}
        shown = original(*[numbers if value is x else value for value in args], **keywords)
        return constant(shown.numpy(), "int64")

    def _spell(
        self,
        symbols: Mapping[str, Symbol | None],
        results: Sequence[Tensor],
        facts: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        if self._kernel is None or not results:
            raise NotSpelled
        remaining = iter(symbols.values())
        given = {
            key: _mapped(value, _values if key in self._plain else lambda _: next(remaining))
            for key, value in self._arguments.items()
        }
        infos = [TensorInfo(tuple(y.shape), dtype_name(y)) for y in results]
        return by_rule(self._kernel.rule, Given(given | dict(facts or {}), infos))

    def _dropout(self, original: Callable[..., Any]) -> Any:
        """The kernel keeps its mask to itself, but shows it if it makes the same draw on ones."""
        x, _, p, is_test, mode = self._args[:5]
        recording, upscales, p = self._recording, mode == "upscale_in_train", float(p)
        seen, state = Seen(recording, self._function, {"x": x}), paddle.get_rng_state()
        result = original(*self._args)
        y = next(tensors_in(result))
        if is_test or p == 0:
            symbol = seen.arguments["x"]
            if p and not upscales:
                seen.computed([(y, apply("mul", symbol, 1 - p))])
            else:
                recording.moved(self._function, x, [(y, symbol)])
            return result
        paddle.set_rng_state(state)
        kept = next(tensors_in(original(paddle.ones_like(x), *self._args[1:]))) != 0
        Seen(recording, self._function, {}).opaque([kept], {"p": str(p)}, RANDOM)
        seen = Seen(recording, self._function, {"x": x, "kept": kept})
        scaled = apply("mul", seen.arguments["x"], 1 / (1 - p) if upscales and p < 1 else 1.0)
        seen.computed([(y, apply("where", seen.arguments["kept"], scaled, 0.0))])
        return result


def _has_data(tensor: Tensor) -> bool:
    return bool(tensor._is_initialized() or 0 in tensor.shape)


def _count(index: Tensor) -> int | None:
    return int(index.sum()) if index.dtype == paddle.bool else None


def _values(tensor: Tensor) -> Any:
    """An attribute that is given as a tensor. A large one stands only for its shape."""
    return tensor.tolist() if tensor.ndim <= 1 and tensor.size <= 32 and _has_data(tensor) else None
