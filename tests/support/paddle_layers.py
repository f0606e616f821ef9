"""Runs a `Batch` through a Paddle layer."""

import paddle

import opspec
from opspec.spec.dtypes import summing_dtype
from support.layers import CHANNELS, STATE, layer_results

BACKEND = opspec.load("paddle").backend


def build(kind, batch, **options):
    paddle.set_default_dtype(summing_dtype(batch.dtype))
    layer = kind(CHANNELS, affine=batch.affine, layout=batch.layout, **batch.settings, **options)
    paddle.set_default_dtype("float32")
    for key, value in zip(STATE, batch.arrays()[0][1:], strict=True):
        if value is not None:
            getattr(layer, key).set_value(value)
    (layer.train if batch.training else layer.eval)()
    return layer


def run(layer, batch, rank=0, call=None):
    (x, *_), grad = batch.shard(rank)
    x = BACKEND.from_numpy(x)
    x.stop_gradient = False
    y = (call or layer)(x.clone())
    y.backward(BACKEND.from_numpy(grad))
    return layer_results(BACKEND, layer, y, x)


class Static(paddle.nn.Layer):
    """Runs a layer under `to_static`, and fails a call that the Python body served."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    @paddle.jit.to_static(full_graph=True)
    def forward(self, x):
        _assert_traced(x)
        return self.layer(x)


@paddle.jit.not_to_static
def _assert_traced(x):
    assert isinstance(x, paddle.pir.Value) and not paddle.in_dynamic_mode()
