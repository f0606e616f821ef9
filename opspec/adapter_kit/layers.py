"""What the frameworks' layers share: their checks, and normalisation over several shards."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, Protocol

from opspec.adapter_kit import composed
from opspec.adapter_kit.composed import Abn, Arrays, per_channel
from opspec.errors import BackendError, SpecError, unknown_name
from opspec.ops.inplace_abn import OP as INPLACE_ABN
from opspec.runtime.frontend import Ops, check_frameworks
from opspec.runtime.loading import load
from opspec.spec.attributes import finite_number
from opspec.spec.layout import other_axes
from opspec.spec.op import Arguments, Attrs, Op

# Runs a native kernel: (name, attributes, inputs, the tensor to overwrite, the gradients to skip).
Kernel = Callable[[str, Attrs, Sequence[Any], Any, int], Sequence[Any]]

_ACTIVATIONS = ("relu", "leaky_relu", "elu", "identity")


class OverwriteError(SpecError, RuntimeError):
    """A tensor may not be overwritten. The frameworks raise RuntimeError for the same mistake."""

    def __init__(self, *_: Any) -> None:
        super().__init__(
            "inplace_abn would overwrite a leaf tensor that requires a gradient, or a view of "
            "one; pass x.clone(), or use ABN"
        )


def native_ops(framework: str) -> Ops | None:
    """The framework's native backend, or None and a warning where it was not built."""
    try:
        return load(f"{framework}-native")
    except BackendError as error:
        warnings.warn(f"opspec's layers will use {framework}'s own ops: {error}", stacklevel=2)
        return None


def calling_frames() -> Iterator[FrameType]:
    """The running Python calls, innermost first. No framework says if a checkpoint is one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _or_unused(name: Any, parameter: Any) -> Any:
    """An activation that has no parameter may be given None."""
    is_unused = isinstance(name, str) and name.lower() in ("relu", "identity", "none")
    return 0.0 if parameter is None and is_unused else parameter


def invertible_activation(name: Any, parameter: Any) -> str:
    return str(INPLACE_ABN.check_activation(name, _or_unused(name, parameter))["activation"])


def any_activation(name: Any, parameter: Any) -> str:
    """The first spelling of an activation that `ABN` applies."""
    found = str(name).lower() if isinstance(name, str) else repr(name)
    found = "identity" if found == "none" else found
    if found not in _ACTIVATIONS:
        raise SpecError(f"ABN: {unknown_name('activation', found, _ACTIVATIONS)}")
    finite_number(INPLACE_ABN, "activation_param", _or_unused(found, parameter))
    return found


def summary(layer: Any) -> str:
    """An ABN layer's settings, for its `repr`."""
    names = ("eps", "momentum", "affine", "track_running_stats", "activation", "activation_param")
    settings = [f"{name}={getattr(layer, name)!r}" for name in names]
    return ", ".join([str(layer.num_features), *settings])


def call_with_state(layer: Any, lib: Any, function: Any, x: Any, *rest: Any, **named: Any) -> Any:
    """Call a layer's function, and keep its running statistics as `torch.nn` does."""

    def call(mean: Any, variance: Any, momentum: float) -> Any:
        state = (layer.weight, layer.bias, mean, variance)
        training = layer.training or mean is None
        return function(x, *state, training, momentum, layer.eps, *rest, **named)

    running = (layer.running_mean, layer.running_var)
    if not layer.training:
        return call(*running, 0.0)
    if not layer.track_running_stats or running[0] is None:
        return call(None, None, 0.0)
    # The count stays a tensor: reading it would stall a GPU and break a graph.
    batches = layer.num_batches_tracked + 1
    if layer.momentum is not None:
        y = call(*running, layer.momentum)
    else:
        batch = (lib.zeros_like(running[0]), lib.zeros_like(running[1]))
        y = call(*batch, 1.0)
        for old, new in zip(running, batch, strict=True):
            lib.assign(old + (new - old) / lib.xp.like(batches, old), old)
    lib.assign(batches, layer.num_batches_tracked)
    return y


def abn_arguments(x: Any, rest: Sequence[Any], layout: str) -> Arguments:
    """The tensors and attributes in a call with the `inplace_abn` package's order of arguments."""
    names = ("training", "momentum", "eps", "activation", "activation_param", "layout")
    values = (*rest[4:8], _or_unused(*rest[7:]), layout)
    return (x, *rest[:4]), dict(zip(names, values, strict=True))


def check(op: Op, ops: Ops, tensors: Sequence[Any], attrs: Attrs, *, is_shard: bool) -> Attrs:
    """Apply the op's rules. A shard may be of any size, as shards count together."""
    check_frameworks(op, tensors, ops._accepts)
    infos = [None if tensor is None else ops.backend.describe(tensor) for tensor in tensors]
    if is_shard and infos[0] is not None and infos[0].shape:
        infos[0] = infos[0]._replace(shape=(None, *infos[0].shape[1:]))
    return op.check(*infos, **attrs)


class Library:
    """A framework's functions, beyond those that the composed ops need."""

    def __init__(self, xp: Arrays, stack: Any, zeros_like: Any, assign: Any = None) -> None:
        self.xp, self.stack, self.zeros_like, self.assign = xp, stack, zeros_like, assign

    def store(self, training: bool, new: Sequence[Any], running: Sequence[Any]) -> None:
        """Write a call's new running statistics into the tensors that came in."""
        if training and running[0] is not None:
            self.assign(new[0], running[0])
            self.assign(new[1], running[1])


class Peers(Protocol):
    """The shards of one batch. Each method is one collective."""

    def gather(self, table: Any) -> Any:
        """Every shard's table, along a new first axis."""

    def add(self, table: Any) -> Any:
        """The sum of every shard's table."""

    def check_count(self, count: Any) -> None:
        """Refuse a joined batch of under two values, where that can be known."""


def merge_moments(xp: Arrays, tables: Any) -> tuple[Any, Any, Any]:
    """The count, mean and M2 of the joined batch, from each shard's. No square is subtracted."""
    counts, means, squares = tables[:, 0], tables[:, 1], tables[:, 2]
    count = xp.sum(counts, (0,))
    shares = counts / count
    rough = xp.sum(shares * means, (0,))
    mean = rough + xp.sum(shares * (means - rough), (0,))
    return count, mean, xp.sum(squares + counts * (means - mean) * (means - mean), (0,))


class Passes:
    """The two passes of one valid batch_norm or inplace_abn call, outside any autodiff.

    Each step runs in `kernel`, or with none in the framework's own ops. `kept` is y for
    inplace_abn and x for batch_norm; `stats` holds the mean and the biased variance that were used.
    """

    def __init__(
        self, lib: Library, attrs: Attrs, kernel: Kernel | None, peers: Peers | None
    ) -> None:
        self.lib, self.xp, self.attrs, self.kernel, self.peers = lib, lib.xp, attrs, kernel, peers
        self.layout: str = attrs["layout"]
        self.keeps_output = "activation" in attrs

    def forward(self, x: Any, weight: Any, bias: Any, *running: Any, into: Any = None) -> Any:
        """y, the new running statistics, `stats` and the count. A kernel writes y to `into`."""
        if self.kernel is not None and self.peers is None:
            return *self.kernel("norm", self.attrs, (x, weight, bias, *running), into, 0), None
        xp, count, new = self.xp, None, running
        if not self.attrs["training"]:
            mean, variance = xp.widen(running[0]), xp.widen(running[1])
        else:
            table = self.moments(x)
            tables = table[None] if self.peers is None else self.peers.gather(table)
            count, mean, squares = merge_moments(xp, tables)
            if self.peers is not None:
                self.peers.check_count(count)
            # A graph cannot refuse a single value, and gets NaN from this.
            unbiased = squares / (count - 1)
            variance = xp.where(count > 1, squares / count, unbiased)
            batch = (mean, unbiased if self.attrs.get("unbiased", True) else variance)
            as_given: Attrs = self.attrs | {"unbiased": False}
            new = composed.running_statistics(xp, x, (running[0], running[1]), batch, **as_given)
        y = self._normalise(x, weight, bias, mean, variance, into)
        return y, *new, self.lib.stack([mean, variance]), count

    def moments(self, x: Any) -> Any:
        """The rows count, mean and M2 of this shard, all zero if it is empty."""
        if self.kernel is not None:
            return self.kernel("norm_moments", self.attrs, (x,), None, 0)[0]
        xp, x = self.xp, self.xp.widen(x)
        mean, variance, _ = composed.moments(xp, x, self.layout)
        count = self.lib.zeros_like(mean) + xp.count(x, other_axes(len(x.shape), self.layout))
        table = self.lib.stack([count, mean, variance * count])
        return xp.where(count > 0, table, self.lib.zeros_like(table))

    def _normalise(self, x: Any, weight: Any, bias: Any, mean: Any, var: Any, into: Any) -> Any:
        given = self.attrs | {"training": False}
        if self.kernel is not None:
            return self.kernel("norm", given, (x, weight, bias, mean, var), into, 0)[0]
        if self.keeps_output:
            return Abn.of(given).forward(self.xp, x, weight, bias, mean, var)[0]
        return composed.batch_norm(self.xp, x, weight, bias, mean, var, **given)[0]

    def backward(self, grad: Any, *saved: Any, count: Any, skip: int = 0) -> tuple[Any, ...]:
        """dx, and this shard's part of dweight and dbias, from (kept, weight, bias, stats)."""
        if self.kernel is not None and self.peers is None:
            return tuple(self.kernel("norm_grad", self.attrs, (grad, *saved), None, skip))
        dx, own, _ = self.input_gradient(grad, *saved, count=count)
        return dx, *self.parameter_gradients(own, saved[1], saved[2])

    def input_gradient(self, grad: Any, *saved: Any, count: Any) -> tuple[Any, Any, Any]:
        """dx, then the sums of dz and of dz * normalised: over this shard, and over all."""
        xp, layout, kernel = self.xp, self.layout, self.kernel
        kept, weight, _, stats = saved
        if kernel is not None:
            own = kernel("norm_grad_sums", self.attrs, (grad, *saved), None, 0)[0]
        else:
            gain, axes = self._inverse_std(stats), other_axes(len(kept.shape), layout)
            unit, dz = self._recover(grad, *saved)
            own = self.lib.stack([xp.sum(dz, axes), xp.sum(dz * unit, axes)])
        joined = own if self.peers is None else self.peers.add(own)
        if kernel is not None:
            inputs = (grad, *saved, joined / count)
            return kernel("norm_grad_apply", self.attrs, inputs, None, 0)[0], own, joined
        if self.attrs["training"]:
            dz = dz - composed.affine(unit, joined[1] / count, None, joined[0] / count, layout)
        scale = Abn.of(self.attrs).scale(xp, weight) if self.keeps_output else xp.widen(weight)
        return xp.like(composed.affine(dz, gain, scale, None, layout), kept), own, joined

    def parameter_gradients(self, sums: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
        dweight = sums[1]
        if self.keeps_output and weight is not None:
            dweight = self.xp.where(self.xp.widen(weight) < 0, -dweight, dweight)
        return self.xp.like(dweight, weight), self.xp.like(sums[0], bias)

    def _inverse_std(self, stats: Any) -> Any:
        return composed.inverse_std(self.xp, stats[1], self.attrs["eps"])

    def _recover(self, grad: Any, kept: Any, weight: Any, bias: Any, stats: Any) -> Any:
        if self.keeps_output:
            return Abn.of(self.attrs).recover(self.xp, grad, kept, weight, bias)
        centred = self.xp.widen(kept) - per_channel(stats[0], kept, self.layout)
        unit = composed.affine(centred, self._inverse_std(stats), None, None, self.layout)
        return unit, self.xp.widen(grad)
