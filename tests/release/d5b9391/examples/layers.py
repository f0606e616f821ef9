import torch
from torch import nn
from opspec_torch import InPlaceABN

model = nn.Sequential(nn.Conv2d(3, 16, 3), InPlaceABN(16, activation="elu", activation_param=1.0))
model(torch.randn(8, 3, 32, 32)).sum().backward()

from opspec_torch import to_batch_norm, to_inplace_abn

model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.LeakyReLU(0.1)).eval()
x = torch.randn(2, 3, 8, 8)
before = model(x)
to_inplace_abn(model)
assert isinstance(model[1], InPlaceABN)
torch.testing.assert_close(model(x), before)
to_batch_norm(model)
assert isinstance(model[2], nn.LeakyReLU)

import paddle
import opspec_paddle

model = paddle.nn.Sequential(paddle.nn.Conv2D(3, 16, 3), opspec_paddle.InPlaceABN(16))
model(paddle.randn([8, 3, 32, 32])).sum().backward()

import jax
import jax.numpy as jnp
import opspec_jax
from jax.sharding import Mesh, PartitionSpec as P

def layer(x, count):
    return opspec_jax.inplace_abn(x, training=True, axis_name="batch", count=count)[0]

mesh, shards = Mesh(jax.devices(), ("batch",)), jax.device_count()
sharded = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))
y = sharded(jnp.arange(shards * 12.0).reshape(-1, 3), jnp.full(shards, 3))
assert not y[3].any()
