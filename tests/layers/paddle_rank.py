"""One rank of test_synchronised.py, on paddle.distributed."""

import copy
import functools
import math
import os
import sys
from unittest import mock

import numpy as np
import paddle
from paddle import distributed, nn
from paddle.distributed.fleet.utils import recompute

from opspec_paddle import InPlaceABN, InPlaceABNSync
from opspec_paddle.layers import functions
from support.layers import CHANNELS, Batch, Notes, sharded
from support.paddle_layers import Static, build, run


def every_batch():
    for batch in sharded(ranks):
        notes.write(f"native {batch}", run(build(InPlaceABNSync, batch), batch, rank))
        with mock.patch.object(functions, "_NATIVE", None):
            notes.write(f"composed {batch}", run(build(InPlaceABNSync, batch), batch, rank))


class Branches(nn.Layer):
    """Layers that do not feed each other, which an executor is free to reorder."""

    def __init__(self):
        super().__init__()
        self.norms = nn.LayerList([InPlaceABNSync(CHANNELS) for _ in range(4)])

    def forward(self, x):
        total = 0
        for index, norm in enumerate(self.norms):
            total = total + norm((x * (index + 1)).sin()) ** (index + 2)
        return total


def in_a_graph():
    batch = sharded(ranks)[1]
    layer = build(InPlaceABNSync, batch)
    notes.write("graph", run(layer, batch, rank, Static(layer)))
    x = paddle.randn([2 + 300 * rank, CHANNELS])
    x.stop_gradient, found = False, []
    for model in (Branches(), *[Static(Branches())] * 30):
        model(x).sum().backward()
        found.append(x.grad.numpy())
        x.clear_gradient()
    notes.write("branches", np.stack(found))


def checkpointed():
    batch = sharded(ranks)[1]
    for reentrant in (True, False):
        layer = build(InPlaceABNSync, batch)
        layer.momentum = 1 - math.sqrt(1 - layer.momentum)  # two updates then equal the one
        call = functools.partial(recompute, layer, use_reentrant=reentrant)
        notes.write(f"checkpoint {reentrant}", run(layer, batch, rank, call))


def collectives():
    with (
        mock.patch.object(distributed, "all_gather", wraps=distributed.all_gather) as gather,
        mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as add,
    ):
        y = InPlaceABNSync(CHANNELS)(paddle.randn([2, CHANNELS]))
        forward = gather.call_count + add.call_count
        y.sum().backward()
        notes.write("collectives", [forward, gather.call_count + add.call_count - forward])


def subgroup():
    """The last rank stays out, and is on its own."""
    is_inside = rank < 2
    batch = Batch((3, 1)) if is_inside else Batch()
    layer = build(InPlaceABNSync, batch, group=distributed.new_group([0, 1]))
    notes.write("subgroup", run(copy.deepcopy(layer), batch, rank if is_inside else 0))


def data_parallel():
    def trained(is_sharded):
        paddle.seed(0)
        norm = (InPlaceABNSync if is_sharded else InPlaceABN)(4, momentum=None)
        model = nn.Sequential(nn.Linear(2, 4), norm)
        wrapped = paddle.DataParallel(model) if is_sharded else model
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())
        for x in paddle.randn([3, ranks, 2, 2]):
            optimizer.clear_grad()
            wrapped(x[rank] if is_sharded else x.flatten(0, 1)).pow(3).mean().backward()
            optimizer.step()
        return {key: value.numpy() for key, value in model.state_dict().items()}

    paddle.set_default_dtype("float64")
    notes.write("data parallel", [trained(True), trained(False)])
    paddle.set_default_dtype("float32")


def misuse():
    layer, x = InPlaceABNSync(CHANNELS), paddle.ones([int(rank == 0), CHANNELS])
    notes.write_error("one value", lambda: layer(x))
    assert (x.numpy() == 1).all() and not layer.running_mean.numpy().any()
    y = layer(paddle.randn([2, CHANNELS]))
    y.add_(paddle.ones_like(y))
    notes.write_error("changed output", y.sum().backward)


def death():
    y = InPlaceABNSync(CHANNELS)(paddle.randn([2, CHANNELS]))
    distributed.barrier()
    if rank < ranks - 1:
        notes.write_error("death", y.sum().backward)
    os._exit(0)


if __name__ == "__main__":
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    notes, address = Notes(folder, rank), f"127.0.0.1:{sys.argv[4]}"
    os.environ.update(
        PADDLE_DISTRI_BACKEND="gloo",
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(ranks),
        PADDLE_MASTER=address,
        PADDLE_CURRENT_ENDPOINT=address,
        PADDLE_TRAINER_ENDPOINTS=",".join([address] * ranks),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=sys.argv[4],
    )
    distributed.init_parallel_env()
    every_batch()
    checkpointed()
    collectives()
    data_parallel()
    misuse()
    in_a_graph() if ranks == 2 else subgroup()
    death()
