"""Statistics shared through `torch.distributed`, and the groups that share them."""

import math
import weakref
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributed, nn

from opspec.ops.inplace_abn import OP as INPLACE_ABN

Group: TypeAlias = Any  # a ProcessGroup, or the number that stands for one in a process outside it

_subgroups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Group]]
_subgroups = weakref.WeakKeyDictionary()


def _is_initialized() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def shared_group(group: Group | None) -> Group | None:
    """The group to communicate in, by default all processes; None if this one is on its own."""
    if not _is_initialized():
        return None
    group = distributed.group.WORLD if group is None else group
    return group if distributed.get_world_size(group) > 1 else None


class Processes:
    """The `Peers` of this process's shard `x`."""

    def __init__(self, group: Group, x: Tensor) -> None:
        self.group = group
        self.has_enough = x.shape[0] * math.prod(x.shape[2:]) >= 2

    def gather(self, table: Tensor) -> Tensor:
        tables = table.new_empty(distributed.get_world_size(self.group), *table.shape)
        distributed.all_gather(list(tables.unbind()), table, self.group)
        return tables

    def add(self, table: Tensor) -> Tensor:
        total = table.clone()
        distributed.all_reduce(total, group=self.group)
        return total

    def check_count(self, count: Tensor) -> None:
        if self.has_enough:  # reading the count would stall a GPU
            return
        if torch.compiler.is_compiling():
            torch._assert_async(count[0] >= 2, INPLACE_ABN.rules["count"])
        else:
            INPLACE_ABN.require(int(count[0]) >= 2, "count", values_in_all_shards=int(count[0]))


class GroupHolder:
    """A layer's group. A copy shares it, and a pickle remembers only that there was a subgroup."""

    def __init__(self, group: Group | None, is_lost: bool = False) -> None:
        self.group, self.is_lost = group, is_lost

    def __deepcopy__(self, memo: Any) -> "GroupHolder":
        return self

    def __reduce__(self) -> Any:
        is_all = self.group is None or (_is_initialized() and self.group is distributed.group.WORLD)
        return GroupHolder, (None, self.is_lost or not is_all)

    def partners(self) -> Group | None:
        if self.is_lost and _is_initialized():
            raise RuntimeError(
                "this InPlaceABNSync was pickled with a subgroup, which a pickle cannot hold; "
                "call set_active_group(model, group), with None for all processes"
            )
        return shared_group(self.group)


def active_group(active: bool) -> Group | None:
    """The group of the processes that pass True, or None if none does. All must call it."""
    if not _is_initialized():
        return None
    votes = [False] * distributed.get_world_size()
    distributed.all_gather_object(votes, bool(active))
    ranks = tuple(rank for rank, vote in enumerate(votes) if vote)
    if not ranks or all(votes):
        return distributed.group.WORLD if ranks else None
    known = _subgroups.setdefault(distributed.group.WORLD, {})
    if ranks not in known:
        known[ranks] = distributed.new_group(list(ranks))
    return known[ranks]


def set_active_group(module: nn.Module, group: Group | None) -> None:
    """Give `group` to every layer in `module` that has a `set_group` method."""
    for layer in module.modules():
        if (set_group := getattr(layer, "set_group", None)) is not None:
            set_group(group)
