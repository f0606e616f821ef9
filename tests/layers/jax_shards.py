"""The part of test_jax_functions.py that needs several devices, which JAX fixes as it starts."""

import re
import sys
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import opspec
import opspec_jax
from opspec_jax.layers import functions
from support.layers import Batch, Notes, example, sharded

PLAIN_BATCH_NORM = Batch((3, 0), activation=None, layout="NHWC")
CALLS = [("native", batch) for batch in (*sharded(3)[1:], PLAIN_BATCH_NORM, Batch((2, 2)))]
CALLS += [("composed", batch) for batch in (sharded(3)[1], Batch((2, 2)), PLAIN_BATCH_NORM)]


def padded(batch, arrays):
    """The shards, each filled up with NaN to the size of the largest."""
    rows = max(batch.rows)
    whole = np.full((len(arrays), rows, *arrays[0].shape[1:]), np.nan, arrays[0].dtype)
    for rank, array in enumerate(arrays):
        whole[rank, : len(array)] = array
    return whole.reshape(-1, *whole.shape[2:])


def sharded_call(batch, mesh, axis_name, check_vma=True):
    function = opspec_jax.inplace_abn if batch.activation else opspec_jax.batch_norm
    rows = P(mesh.axis_names)

    def body(x, weight, bias, running, count):
        count = count if len(set(batch.rows)) > 1 else None
        options = batch.attrs | {"axis_name": axis_name, "count": count}
        y, *running = function(x, weight, bias, *running, **options)
        return y, running

    in_specs = (rows, P(), P(), P(), rows)
    mapped = jax.shard_map(
        body, mesh=mesh, in_specs=in_specs, out_specs=(rows, P()), check_vma=check_vma
    )

    def both_passes(x, weight, bias, running, grad):
        def forward(*inputs):
            return mapped(*inputs, running, np.int32(batch.rows))

        y, pull, new = jax.vjp(forward, x, weight, bias, has_aux=True)
        return y, *new, *pull(grad)

    shards = [batch.shard(rank) for rank in range(len(batch.rows))]
    x, grad = padded(batch, [s[0][0] for s in shards]), padded(batch, [s[1] for s in shards])
    state = shards[0][0][1:]
    return jax.jit(both_passes), (x, *state[:2], state[2:], grad)


def results(batch, shape=None, check_vma=True):
    devices = np.array(jax.devices()[: len(batch.rows)])
    mesh = Mesh(devices.reshape(shape), ("a", "b")) if shape else Mesh(devices, ("a",))
    with jax.enable_x64(batch.dtype == "float64"):
        call, arguments = sharded_call(batch, mesh, ("a", "b") if shape else "a", check_vma)
        values = jax.device_get(call(*arguments))
    keys = ("y", "running_mean", "running_var", "grad_x", "grad_weight", "grad_bias")
    found = {key: value for key, value in zip(keys, values, strict=True) if value is not None}
    valid = (np.arange(max(batch.rows)) < np.array(batch.rows)[:, None]).ravel()
    for key in ("y", "grad_x"):
        assert not found[key][~valid].any(), "padding gives zeros"
        found[key] = found[key][valid]
    return found


def unsynchronised(layer):
    """Gradients with each shard on its own, under `shard_map` and under `vmap`."""
    (x, weight, *_), _ = Batch().arrays()

    def body(x, weight):
        return opspec_jax.hswish(layer(x, weight, training=True)[0])

    def gradients(function, x):
        return jax.jit(jax.grad(lambda *inputs: function(*inputs).sum(), (0, 1)))(x, weight)

    mesh = Mesh(jax.devices()[:2], ("a",))
    mapped = jax.shard_map(body, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    found = gradients(mapped, x), gradients(jax.vmap(body, (0, None)), x.reshape(2, 2, 3, 5, 7))
    return [np.concatenate([np.ravel(part) for part in parts]) for parts in found]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    notes = Notes(sys.argv[3], 0)
    for route, batch in CALLS:
        with mock.patch.object(
            functions, "_NATIVE", functions._NATIVE if route == "native" else None
        ):
            notes.write(f"{route} {batch}", results(batch))
    notes.write("unchecked", results(Batch((3, 1)), check_vma=False))
    notes.write("two axes", results(Batch((3, 1, 0, 2)), shape=(2, 2)))
    notes.write("unsynchronised", unsynchronised(opspec_jax.inplace_abn))
    notes.write("unsynchronised op", unsynchronised(opspec.inplace_abn))
    call, arguments = sharded_call(Batch((3, 1)), Mesh(jax.devices()[:2], ("a",)), "a")
    text = call.lower(*arguments).as_text()
    notes.write(
        "collectives", re.findall(r"stablehlo\.(all_\w+|reduce_scatter|collective\w+)", text)
    )
    train = example("flax_inplace_abn").train
    notes.write("flax", [train(jax.devices()[:count]) for count in (1, 3)])
