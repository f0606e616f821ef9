"""One rank of test_synchronised.py, on torch.distributed."""

import copy
import functools
import io
import math
import os
import sys
from unittest import mock

import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from opspec_torch import InPlaceABNSync, active_group, set_active_group
from opspec_torch.layers import functions
from support.layers import CHANNELS, Batch, Notes, sharded
from support.torch_layers import build, run


def every_batch():
    for batch in sharded(ranks):
        notes.write(f"native {batch}", run(build(InPlaceABNSync, batch), batch, rank))
        with mock.patch.object(functions, "_NATIVE_DEVICES", ()):
            notes.write(f"composed {batch}", run(build(InPlaceABNSync, batch), batch, rank))


def in_a_graph():
    batch = sharded(ranks)[1]
    layer = build(InPlaceABNSync, batch)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    notes.write("graph", run(layer, batch, rank, compiled))


def checkpointed():
    batch = sharded(ranks)[1]
    for reentrant in (True, False):
        layer = build(InPlaceABNSync, batch)
        layer.momentum = 1 - math.sqrt(1 - layer.momentum)  # two updates then equal the one
        call = functools.partial(checkpoint, layer, use_reentrant=reentrant)
        notes.write(f"checkpoint {reentrant}", run(layer, batch, rank, call))


def collectives():
    def count(action):
        before = distributed.group.WORLD._get_sequence_number_for_group()
        result = action()
        return distributed.group.WORLD._get_sequence_number_for_group() - before, result

    forward, y = count(lambda: InPlaceABNSync(CHANNELS)(torch.randn(2, CHANNELS)))
    notes.write("collectives", [forward, count(y.sum().backward)[0]])


def subgroup():
    """The last rank stays out, and is on its own."""
    is_inside = rank < 2
    batch = Batch((3, 1)) if is_inside else Batch()
    model = nn.Sequential(build(InPlaceABNSync, batch))
    set_active_group(model, active_group(is_inside))
    assert active_group(is_inside) is model[0].group and active_group(False) is None
    assert active_group(True) is distributed.group.WORLD
    notes.write("subgroup", run(copy.deepcopy(model)[0], batch, rank if is_inside else 0))
    torch.save(model, file := io.BytesIO())
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    notes.write_error("pickled subgroup", lambda: restored(torch.randn(2, CHANNELS)))


def data_parallel():
    def trained(is_sharded):
        torch.manual_seed(0)
        group = None if is_sharded else distributed.GroupMember.NON_GROUP_MEMBER
        model = nn.Sequential(nn.Linear(2, 4), InPlaceABNSync(4, momentum=None, group=group))
        model.double()
        wrapped = nn.parallel.DistributedDataParallel(model) if is_sharded else model
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(3, ranks, 2, 2, dtype=torch.float64):
            optimizer.zero_grad()
            wrapped(x[rank] if is_sharded else x.flatten(0, 1)).pow(3).mean().backward()
            optimizer.step()
        return {key: value.numpy() for key, value in model.state_dict().items()}

    notes.write("data parallel", [trained(True), trained(False)])


def misuse():
    layer, x = InPlaceABNSync(CHANNELS), torch.ones(int(rank == 0), CHANNELS)
    notes.write_error("one value", lambda: layer(x))
    assert (x == 1).all() and not layer.running_mean.any() and not layer.num_batches_tracked
    y = layer(torch.randn(2, CHANNELS))
    y += 1
    notes.write_error("changed output", y.sum().backward)


def death():
    y = InPlaceABNSync(CHANNELS)(torch.randn(2, CHANNELS))
    distributed.barrier()
    if rank < ranks - 1:
        notes.write_error("death", y.sum().backward)
    os._exit(0)


if __name__ == "__main__":
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    notes = Notes(folder, rank)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    every_batch()
    checkpointed()
    collectives()
    data_parallel()
    misuse()
    in_a_graph() if ranks == 2 else subgroup()
    death()
