# Generated from opspec/ops/ by `make docs`.
from collections.abc import Callable
from typing import Any

from opspec.spec.argument_types import *
from opspec.spec.op import Op

def as_op(op: Op, function: Callable[..., Any]) -> Callable[..., Any]: ...

class OpMethods:
    def add(self, /, x: TensorT, y: Tensor) -> TensorT:
        """`x + y`, correctly rounded. There is no broadcasting.

        Args:
            x: A tensor of any rank.
            y: A tensor of the same shape.
        """

    def avg_pool2d(self, /, x: TensorT, kernel: Ints, *, stride: Ints | None=None, padding: Amounts | str=0, ceil_mode: bool=False, count_include_pad: bool=True, layout: str='NCHW') -> TensorT:
        """The mean of each window. `stride`, `padding` and `ceil_mode` are as for max_pool2d.

        With `count_include_pad` a window is divided by the number of its input and padding elements,
        and without it by that of its input elements. What ceil mode adds past the padding never
        counts. Unspecified: the gradient of a plane whose incoming gradient holds an infinity.

        Args:
            x: A batch of images, of rank 4.
            kernel: The window's size, for both axes or as (h, w).
            stride: The step between windows, for both axes or as (h, w). None means `kernel`.
            padding: An int, (h, w), ((top, bottom), (left, right)), "valid", "same" or "full".
            ceil_mode: Whether a last window may reach past the padding.
            count_include_pad: Whether padding counts in a window's divisor.
            layout: "NCHW" has the channels on axis 1, and "NHWC" on the last axis.
        """

    def batch_norm(self, /, x: TensorT, weight: Tensor | None=None, bias: Tensor | None=None, running_mean: Tensor | None=None, running_var: Tensor | None=None, *, training: bool, momentum: float=0.1, eps: float=1e-05, unbiased: bool=True, layout: str='NCHW') -> tuple[TensorT, Any, Any]:
        """`(x - mean) / sqrt(var + eps) * weight + bias` for each channel, for rank 2 to 5.

        Returns `(y, running_mean, running_var)` as new values, None where none came in. Training uses
        the batch's mean and biased variance, and stores `(1 - momentum) * old + momentum * batch`;
        `unbiased` multiplies the stored variance by `n / (n - 1)`. Eval mode uses the running
        statistics and may return the same objects. Per-channel inputs may be float32 beside a half
        `x`. Unspecified: in training, a channel that holds an infinity.

        Args:
            x: A tensor of rank 2 to 5, with the batch on axis 0.
            weight: Each channel's scale.
            bias: Each channel's shift.
            running_mean: Each channel's mean so far.
            running_var: Each channel's variance so far.
            training: Whether to use the batch's statistics, and update the running ones.
            momentum: The weight of the batch in the new running statistics.
            eps: Added to the variance, inside the square root.
            unbiased: Whether the running variance takes the batch's unbiased one.
            layout: "NCHW" has the channels on axis 1, and "NHWC" on the last axis.
        """

    def conv2d(self, /, x: TensorT, weight: Tensor, bias: Tensor | None=None, *, stride: Ints=1, padding: Amounts | str=0, dilation: Ints=1, groups: Int=1, layout: str='NCHW') -> TensorT:
        """Cross-correlation. `weight` is `(out, in / groups, kh, kw)` in either layout.

        `padding` is an int, `(h, w)`, `((top, bottom), (left, right))`, `"valid"`, `"same"` or
        `"full"`. Same gives `ceil(n / stride)` outputs, counts dilation and puts an odd element at the
        end. Full pads `dilation * (k - 1)` on each side. Unspecified: a non-finite value times padding,
        or times a position that the stride or dilation skips in a gradient.

        Args:
            x: A batch of images, of rank 4.
            weight: The filters, as (out, in / groups, kh, kw).
            bias: One value for each output channel.
            stride: The step between windows, for both axes or as (h, w).
            padding: An int, (h, w), ((top, bottom), (left, right)), "valid", "same" or "full".
            dilation: The step between a window's elements, for both axes or as (h, w).
            groups: How many groups of channels are convolved apart.
            layout: "NCHW" has the channels on axis 1, and "NHWC" on the last axis.
        """

    def cross_entropy(self, /, logits: TensorT, labels: Tensor) -> TensorT:
        """The mean over the batch of `-log(softmax(logits)[label])`, as a scalar.

        Adding a constant to a row costs no accuracy. A label out of range is refused, or gives NaN
        inside a traced graph. Unspecified: the loss of an empty batch, and a row whose maximum is
        infinite.

        Args:
            logits: The scores, as (batch, classes).
            labels: Each row's class, as an integer from 0.
        """

    def elu(self, /, x: TensorT, *, alpha: float=1.0) -> TensorT:
        """`x` where it is positive and `alpha * (exp(x) - 1)` elsewhere, for any rank.

        Small negative inputs keep their digits, as with `expm1`. At 0 either slope is right.
        Unspecified: the slope at NaN.

        Args:
            x: A tensor of any rank.
            alpha: The result tends to `-alpha` as `x` falls.
        """

    def global_avg_pool2d(self, /, x: TensorT, *, layout: str='NCHW') -> TensorT:
        """The mean over height and width. Returns `(N, C)`.

        Args:
            x: A batch of images, of rank 4.
            layout: "NCHW" has the channels on axis 1, and "NHWC" on the last axis.
        """

    def hswish(self, /, x: TensorT) -> TensorT:
        """`x * clip(x + 3, 0, 6) / 6`, for any rank.

        It is `x` for `x >= 3`, with no overflow on the way, and 0 for `x <= -3`. The slope is 0 at -3
        and 1 at 3. Unspecified: the value at -inf, and the slope at NaN and at the infinities.

        Args:
            x: A tensor of any rank.
        """

    def inplace_abn(self, /, x: TensorT, weight: Tensor | None=None, bias: Tensor | None=None, running_mean: Tensor | None=None, running_var: Tensor | None=None, *, training: bool, momentum: float=0.1, eps: float=1e-05, activation: str='leaky_relu', activation_param: float=0.01, layout: str='NCHW') -> tuple[TensorT, Any, Any]:
        """`activation(normalised * (abs(weight) + eps) + bias)`, invertible so that `x` can go.

        Returns like batch_norm, with the unbiased running variance. With no weight the scale is
        exactly 1. The slope of `abs` at 0 is +1, so a weight that starts at zero trains. The
        activations are `leaky_relu`, `elu` and `identity` (also `none`). Afterwards the contents of `x`
        are unspecified; a read-only or self-overlapping `x` is computed out of place. Under a
        framework's autodiff, backward keeps only `y` and per-channel values. Within rounding of the
        kink either slope is right, and where ELU saturates the gradients stay finite.

        Args:
            x: A tensor of rank 2 to 5, with the batch on axis 0.
            weight: Each channel's scale.
            bias: Each channel's shift.
            running_mean: Each channel's mean so far.
            running_var: Each channel's variance so far.
            training: Whether to use the batch's statistics, and update the running ones.
            momentum: The weight of the batch in the new running statistics.
            eps: Added to the variance, inside the square root.
            activation: "leaky_relu", "elu" or "identity".
            activation_param: The slope of leaky_relu, or the alpha of elu.
            layout: "NCHW" has the channels on axis 1, and "NHWC" on the last axis.
        """

    def leaky_relu(self, /, x: TensorT, *, slope: float=0.01) -> TensorT:
        """`x` where it is positive and `slope * x` elsewhere, for any rank.

        At 0 either slope is right, as the frameworks differ there. Unspecified: the slope at NaN, and
        the value at -inf when `slope` is 0.

        Args:
            x: A tensor of any rank.
            slope: The factor for negative inputs.
        """

    def linear(self, /, x: TensorT, weight: Tensor, bias: Tensor | None=None) -> TensorT:
        """`x @ weight.T + bias` over the last axis of `x`. `weight` is `(out, in)`.

        Args:
            x: A tensor of rank 1 or more, whose last axis has `in` elements.
            weight: The matrix, as (out, in).
            bias: One value for each output channel.
        """

    def max_pool2d(self, /, x: TensorT, kernel: Ints, *, stride: Ints | None=None, padding: Amounts | str=0, dilation: Ints=1, ceil_mode: bool=False, layout: str='NCHW') -> TensorT:
        """The maximum of each window. `stride` defaults to `kernel`, and `padding` is as for conv2d.

        Padding never wins, not even against -inf. The first maximum in row-major order takes the
        gradient. `ceil_mode` rounds the number of windows up, then drops a last window that starts
        past the input. The result is exact. Unspecified: the gradient of a window that holds NaN.

        Args:
            x: A batch of images, of rank 4.
            kernel: The window's size, for both axes or as (h, w).
            stride: The step between windows, for both axes or as (h, w). None means `kernel`.
            padding: An int, (h, w), ((top, bottom), (left, right)), "valid", "same" or "full".
            dilation: The step between a window's elements, for both axes or as (h, w).
            ceil_mode: Whether a last window may reach past the padding.
            layout: "NCHW" has the channels on axis 1, and "NHWC" on the last axis.
        """

    def pad(self, /, x: TensorT, widths: Amounts, *, mode: str='constant', value: float=0.0) -> TensorT:
        """Extend each axis by `widths`, written as for `numpy.pad`, for any rank.

        The modes are `constant` (also `zeros`), `reflect`, `edge` (also `replicate`) and `wrap` (also
        `circular`). They keep NumPy's meaning when a width exceeds the axis. In constant mode a
        negative width crops. A rank-0 `x` takes `widths=()`. The result is exact.

        Args:
            x: A tensor of any rank.
            widths: An int, one (before, after) pair, or one pair for each axis.
            mode: "constant", "reflect", "edge" or "wrap".
            value: What constant mode fills in.
        """

    def relu(self, /, x: TensorT) -> TensorT:
        """`max(x, 0)`, for any rank. The slope at 0 is 0. Unspecified: the slope at NaN.

        Args:
            x: A tensor of any rank.
        """

    def reshape(self, /, x: TensorT, shape: Ints) -> TensorT:
        """The same elements, in row-major order, under another shape.

        One size may be -1, and 0 is a real size. A backend gets the shape with -1 worked out, unless
        the batch size is unknown. `(x.shape[0], -1)` works then too.

        Args:
            x: A tensor of any rank.
            shape: The new sizes, of which one may be -1.
        """

    def sigmoid(self, /, x: TensorT) -> TensorT:
        """`1 / (1 + exp(-x))`, for any rank. Small results keep their digits.

        Args:
            x: A tensor of any rank.
        """

    def softmax(self, /, x: TensorT, *, axis: Int=-1) -> TensorT:
        """`exp(x) / sum(exp(x))` along `axis`.

        Adding a constant to a row costs no accuracy, and -inf gives 0. A backend gets `axis` counted
        from the front. Unspecified: a row whose maximum is infinite, or whose incoming gradient holds
        an infinity.

        Args:
            x: A tensor of any rank.
            axis: The axis along which the results add up to 1.
        """
