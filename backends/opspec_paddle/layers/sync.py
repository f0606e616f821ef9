"""Statistics shared through `paddle.distributed`, in dygraph and in a Program."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, distributed
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

from opspec.adapter_kit.layers import Passes
from opspec.ops.inplace_abn import OP as INPLACE_ABN
from opspec_paddle.backend.arrays import PADDLE

_MARK = "opspec_synchronised"


def shared_group(group: Any) -> Any:
    """The group to communicate in, by default all processes; None if this one is on its own."""
    if not distributed.is_initialized():
        return None
    group = distributed.get_group(0) if group is None else group
    return group if group.is_member() and group.nranks > 1 else None


class Processes:
    """The `Peers` of this process's shard `x`."""

    def __init__(self, group: Any, x: Tensor, channels: int) -> None:
        self.group = group
        self.turn: Any = None  # in a Program, a zero that the next collective waits for
        self.has_enough = math.prod(x.shape) >= 2 * channels

    def gather(self, table: Tensor) -> Tensor:
        group = self.group
        if not paddle.in_dynamic_mode():
            return paddle._C_ops.all_gather(self._in_turn(table)[None], group.id, group.nranks)
        tables: list[Any] = []
        distributed.all_gather(tables, table, group)
        return paddle.stack(tables)

    def add(self, table: Tensor) -> Tensor:
        if not paddle.in_dynamic_mode():
            return paddle._C_ops.all_reduce(
                self._in_turn(table), self.group.id, distributed.ReduceOp.SUM
            )
        total = table.clone()
        distributed.all_reduce(total, group=self.group)
        return total

    def _in_turn(self, table: Tensor) -> Tensor:
        return table + PADDLE.like(self.turn, table)

    def check_count(self, count: Tensor) -> None:
        if paddle.in_dynamic_mode() and not self.has_enough:  # reading it would stall a GPU
            INPLACE_ABN.require(int(count[0]) >= 2, "count", values_in_all_shards=int(count[0]))


class GroupHolder:
    """A layer's group, which its copies share."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __deepcopy__(self, memo: Any) -> "GroupHolder":
        return self


class _Shard:
    """One synchronised call. A PyLayer takes and returns only tensors that are present."""

    def __init__(self, passes: Passes, tensors: Sequence[Tensor], may_overwrite: bool) -> None:
        self.passes, self.version = passes, 0
        self.present = [tensor is not None for tensor in tensors]
        self.wanted = [not tensor.stop_gradient for tensor in tensors if tensor is not None]
        x = tensors[0]
        self.may_be_empty = not paddle.in_dynamic_mode() and x.shape[0] < 1 <= min(x.shape[1:])
        self.shape = x.shape
        self.overwrites = may_overwrite and not x.stop_gradient and x.is_contiguous()

    def shaped(self, tensor: Tensor) -> Tensor:
        """An empty tensor loses its shape and dtype as it enters or leaves a Program's block."""
        if not self.may_be_empty:
            return tensor
        tensor = tensor.reshape([-1, *self.shape[1:]])
        if self.shape[0] == -1:  # it is seldom empty, so not worth a copy
            return tensor
        return paddle.concat([paddle.zeros(self.shape, tensor.dtype), tensor])

    def forward(self, ctx: Any, *given: Any) -> tuple[Any, ...]:
        x, weight, bias, *running = _spread(given, self.present)
        into = x if self.overwrites else None
        y, *new, stats, count = self.passes.forward(x, weight, bias, *running, into=into)
        ctx.save_for_backward(y, stats, count, *(t for t in (weight, bias) if t is not None))
        return y, *(t for t in new if t is not None)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        y, stats, count, *parameters = ctx.saved_tensor()  # once: `recompute` allows no more
        if paddle.in_dynamic_mode() and y.inplace_version > self.version:  # PyLayer does not check
            raise RuntimeError("inplace_abn's output was changed in place before backward")
        weight, bias = _spread(parameters, self.present[1:3])
        saved = (self.shaped(y), weight, bias, stats)
        found = (*self.passes.backward(self.shaped(grad), *saved, count=count), None, None)
        found = tuple(item for item, there in zip(found, self.present, strict=True) if there)
        return tuple(item if keep else None for item, keep in zip(found, self.wanted, strict=True))


def _spread(given: Sequence[Any], present: Sequence[bool]) -> list[Any]:
    remaining = iter(given)
    return [next(remaining) if there else None for there in present]


class _Layer(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, shard: _Shard, *given: Any) -> Any:
        ctx.shard = shard
        with paddle.amp.auto_cast(False):
            return shard.forward(ctx, *given)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        with paddle.amp.auto_cast(False):
            return ctx.shard.backward(ctx, grad)


def normalise(
    passes: Passes, peers: Processes, tensors: Sequence[Tensor], may_overwrite: bool
) -> Sequence[Any]:
    """y and the new running statistics of a training call on this process's shard."""
    shard = _Shard(passes, tensors, may_overwrite)
    given = [tensor for tensor in tensors if tensor is not None]
    if not paddle.in_dynamic_mode():
        return _append_to_program(shard, peers, *given)
    outputs = _Layer.apply(shard, *given)
    outputs = outputs if isinstance(outputs, (tuple, list)) else (outputs,)
    shard.version = outputs[0].inplace_version
    return outputs


def _append_to_program(shard: _Shard, peers: Processes, x: Tensor, *others: Any) -> Sequence[Any]:
    """Each process's executor runs independent blocks in an order of its own, which would pair up
    the wrong collectives. So each block takes a zero from the one before, and hands back its
    gradient.
    """
    block, ctx = paddle.pir.get_current_insertion_point().block(), StaticPyLayerContext()
    earlier = [op for op in block.ops if op.has_attr(_MARK)]
    turn = earlier[-1].results()[-1] if earlier else paddle.zeros([1], "float32")

    def forward(*values: Any) -> Any:
        *given, peers.turn = values
        return *shard.forward(ctx, *given), paddle.zeros([1], "float32")

    def backward(*grads: Any) -> Any:
        peers.turn = grads[-1]
        gradients = shard.backward(ctx, grads[0])
        return *gradients, None if turn.stop_gradient else paddle.zeros([1], "float32")

    inputs = [shard.shaped(x), *others, turn]
    y, *new, turn_after = paddle.static.nn.static_pylayer(forward, inputs, backward)
    turn_after.stop_gradient = y.stop_gradient
    turn_after.get_defining_op().set_bool_attr(_MARK, True)
    return shard.shaped(y), *map(PADDLE.detach, new)
