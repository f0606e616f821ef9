"""The layers of `opspec_torch.layers` for Paddle."""

from typing import Any

import paddle
from paddle import Tensor, nn

from opspec.adapter_kit import layers
from opspec.ops.inplace_abn import OP as INPLACE_ABN
from opspec.spec import attributes
from opspec_paddle.layers import functions, sync

paddle.jit.not_to_static(layers.call_with_state)  # it branches on the layer's settings alone


class HSwish(nn.Layer):  # type: ignore[misc]
    """`x * clip(x + 3, 0, 6) / 6`. It keeps only its input for backward."""

    def forward(self, x: Tensor) -> Tensor:
        return functions.hswish(x)


class BatchNorm2D(nn.BatchNorm2D):  # type: ignore[misc]
    """`paddle.nn.BatchNorm2D` on opspec's kernels, with Paddle's arguments and state keys."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_data_format(self._data_format)
        self._check_input_dim(input)
        frozen = not self.training if self._use_global_stats is None else self._use_global_stats
        return functions.batch_norm(
            *(input, self.weight, self.bias, self._mean, self._variance),
            *(not frozen, 1 - self._momentum, self._epsilon),
            layout=self._data_format,
            unbiased=False,
        )


class ABN(nn.Layer):  # type: ignore[misc]
    """Batch norm of rank 2 to 5, then `relu`, `leaky_relu`, `elu` or `identity`.

    Its arguments and state keys are those of `opspec_torch.ABN`: `momentum` weights the new batch,
    and the running variance is unbiased. `layout="NHWC"` puts channels last.
    """

    _check_activation = staticmethod(layers.any_activation)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
        *,
        layout: str = "NCHW",
    ) -> None:
        self._check_activation(activation, activation_param)
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.activation, self.activation_param = activation, activation_param
        self.layout = attributes.check_layout(INPLACE_ABN, layout)
        dtype = "float64" if paddle.get_default_dtype() == "float64" else "float32"
        for name, value in (("weight", 1.0), ("bias", 0.0)):
            start = paddle.ParamAttr(initializer=nn.initializer.Constant(value))
            made = self.create_parameter([num_features], start, dtype) if affine else None
            setattr(self, name, made)
        buffers = {
            "running_mean": paddle.zeros([num_features], dtype),
            "running_var": paddle.ones([num_features], dtype),
            "num_batches_tracked": paddle.zeros([], "int64"),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)

    @paddle.jit.not_to_static  # type: ignore[untyped-decorator]
    def _activated(self, x: Tensor) -> Any:
        name = layers.any_activation(self.activation, self.activation_param)
        y = self._normalise(functions.batch_norm, x)
        return functions.activate(y, name, self.activation_param)

    def _normalise(self, function: Any, x: Tensor, *rest: Any, **named: Any) -> Any:
        library, layout = functions.LIBRARY, self.layout
        return layers.call_with_state(self, library, function, x, *rest, layout=layout, **named)

    def forward(self, x: Tensor) -> Tensor:
        return self._activated(x)

    def extra_repr(self) -> str:
        return f"{layers.summary(self)}, layout={self.layout!r}"


class InPlaceABN(ABN):
    """`ABN` that may overwrite its input, and keeps only its output for backward.

    So that it can be inverted, the scale is `abs(weight) + eps` and `relu` is refused.
    """

    _check_activation = staticmethod(layers.invertible_activation)

    def _partners(self) -> Any:
        return None

    @paddle.jit.not_to_static  # type: ignore[untyped-decorator]
    def _activated(self, x: Tensor) -> Any:
        arguments = (x, self.activation, self.activation_param)
        return self._normalise(functions.activated, *arguments, group=self._partners())


class InPlaceABNSync(InPlaceABN):
    """`InPlaceABN` on the statistics of every process in `group`, by default all of them."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
        group: Any = None,
        *,
        layout: str = "NCHW",
    ) -> None:
        settings = (eps, momentum, affine, track_running_stats, activation, activation_param)
        super().__init__(num_features, *settings, layout=layout)
        self.set_group(group)

    def set_group(self, group: Any) -> None:
        """Choose the processes to synchronise with. A Program keeps those it was built with."""
        self._holder = sync.GroupHolder(group)

    @property
    def group(self) -> Any:
        return self._holder.group

    def _partners(self) -> Any:
        return sync.shared_group(self.group) if self.training else None


# The default `to_static` then puts each layer in its graph whole, as it does Paddle's own.
for _layer in (HSwish, BatchNorm2D, ABN):
    paddle.jit.marker.unified(_layer, for_sot=True, for_ast=False)
