# Generated from opspec/ops/ by `make docs`.
from collections.abc import Callable, Sequence
from typing import Any

from opspec.spec.argument_types import *
from opspec.spec.op import Op

def as_op(op: Op, function: Callable[..., Any]) -> Callable[..., Any]: ...

class OpMethods:
    def hswish(self, /, x: TensorT) -> TensorT:
        """`x * clip(x + 3, 0, 6) / 6`, for any rank.

        It is `x` for `x >= 3`, with no overflow on the way, and 0 for `x <= -3`. The slope is 0 at -3
        and 1 at 3. Unspecified: the value at -inf, and the slope at NaN and at the infinities.

        Args:
            x: A tensor of any rank.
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

    def add(self, /, x: TensorT, y: Tensor) -> TensorT:
        """`x + y`, correctly rounded. There is no broadcasting.

        Args:
            x: A tensor of any rank.
            y: A tensor of the same shape.
        """

    def attention(self, /, query: TensorT, key: Tensor, value: Tensor, mask: Tensor | None=None, bias: Tensor | None=None, *, scale: float | None=None, causal: bool=False) -> TensorT:
        """`softmax(scale * query @ key.T + bias) @ value` for each head, over the keys that are kept.

        With fewer key heads, query head `h` uses key head `h // group`. A key is dropped where `mask`
        is False, where `bias` is -inf, and under `causal` where its position is past the query's, both
        counted from 0. A row with no key left gives 0 and adds nothing to any gradient. A backend
        always gets `scale` as a number.

        A row whose bias is the type's lowest value throughout is not masked, but rounding leaves
        nothing of its scores: any mixture of the values will do, or 0. Unspecified: what depends on an
        infinity other than the bias's -inf, on a score too large for the type, or on a NaN that only
        dropped positions hold; and the gradients that such a row, or one with no scores left, adds to.

        Args:
            query: As (..., heads, queries, depth).
            key: As (..., key heads, keys, depth).
            value: As (..., key heads, keys, value depth).
            mask: Booleans that broadcast to (..., heads, queries, keys). True keeps a key.
            bias: Added to the scaled scores, to which it broadcasts.
            scale: The factor on `query @ key.T`. None means `1 / sqrt(depth)`.
            causal: Whether query `i` sees only the keys up to `i`.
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

    def concat(self, /, *xs: TensorT, axis: Int=0) -> TensorT:
        """The tensors joined along `axis`, in order. The result is exact.

        Any of them may be empty. A backend gets `axis` counted from the front.

        Args:
            xs: One tensor or more, each as an argument of its own.
            axis: The axis along which they are joined.
        """

    def conv_transpose2d(self, /, x: TensorT, weight: Tensor, bias: Tensor | None=None, *, stride: Ints=1, padding: Amounts | str=0, output_padding: Ints=0, dilation: Ints=1, groups: Int=1, layout: str='NCHW') -> TensorT:
        """conv2d's input gradient, plus a bias. `weight` is `(in, out / groups, kh, kw)`.

        Each input element adds its multiple of the filters, unflipped, `stride` further on than its
        neighbour. That gives `(n - 1) * stride + dilation * (k - 1) + 1` outputs along an axis.
        `output_padding` adds more at the end, and `padding` is then cut from either side. Same leaves
        `n * stride` outputs and cuts an odd element from the end. Full cuts `dilation * (k - 1)` from
        each side. Unspecified: a non-finite value times a position that is cut, or that the stride or
        dilation skips.

        Args:
            x: A batch of images, of rank 4.
            weight: The filters, as (in, out / groups, kh, kw).
            bias: One value for each output channel.
            stride: The step in the result between inputs, for both axes or as (h, w).
            padding: An int, (h, w), ((top, bottom), (left, right)), "valid", "same" or "full".
            output_padding: Further outputs at the end of each axis, for both or as (h, w).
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

    def embedding(self, /, indices: Tensor, weight: TensorT, *, padding_index: Int | None=None) -> TensorT:
        """`weight[indices]`: one row of `weight` for each index. The result is exact.

        A row's gradient is the sum over all its uses. The row `padding_index` is looked up like any
        other, but its gradient is 0. A backend gets `padding_index` counted from the front. An index
        out of range is refused, and its result is unspecified inside a traced graph.

        Args:
            indices: Integers from 0, of any rank.
            weight: The table, as (rows, features).
            padding_index: The row that gets no gradient, if any.
        """

    def gelu(self, /, x: TensorT, *, approximate: str='none') -> TensorT:
        """`x * (1 + erf(x / sqrt(2))) / 2`, for any rank.

        With `approximate="tanh"`, `tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))` takes the place of `erf`.
        The sum may cancel, so far below 0 the result is accurate only beside `x`. Unspecified: the
        value at -inf, and the gradient at the infinities, where `grad * x` overflows, and in the tanh
        form where `x^2` does.

        Args:
            x: A tensor of any rank.
            approximate: "none" for the error function, or "tanh".
        """

    def global_avg_pool2d(self, /, x: TensorT, *, layout: str='NCHW') -> TensorT:
        """The mean over height and width. Returns `(N, C)`.

        Args:
            x: A batch of images, of rank 4.
            layout: "NCHW" has the channels on axis 1, and "NHWC" on the last axis.
        """

    def group_norm(self, /, x: TensorT, weight: Tensor | None=None, bias: Tensor | None=None, *, groups: Int, eps: float=1e-05, layout: str='NCHW') -> TensorT:
        """`(x - mean) / sqrt(var + eps) * weight + bias`, over each sample's groups of channels.

        A group is a run of adjacent channels with all their positions, so as many groups as channels
        give instance norm. The variance is the biased one. The parameters are per channel, and may be
        float32 beside a half `x`. Unspecified: a group that holds an infinity, whose squares overflow
        the type that sums are held in, or that is constant while eps is 0.

        Args:
            x: A tensor of rank 2 or more, with the batch on axis 0.
            weight: Each channel's scale.
            bias: Each channel's shift.
            groups: Into how many groups the channels are split.
            eps: Added to the variance, inside the square root.
            layout: "NCHW" has the channels on axis 1, and "NHWC" on the last axis.
        """

    def hardsigmoid(self, /, x: TensorT, *, slope: float=1 / 6, offset: float=0.5) -> TensorT:
        """`clip(slope * x + offset, 0, 1)`, for any rank.

        The defaults give `relu6(x + 3) / 6`. Within rounding of a kink either slope is right.
        Unspecified: the slope at NaN, and the value at the infinities when `slope` is 0.

        Args:
            x: A tensor of any rank.
            slope: The slope between the kinks. ONNX and Keras 2 default to 0.2.
            offset: The value at 0, before clipping.
        """

    def layer_norm(self, /, x: TensorT, weight: Tensor | None=None, bias: Tensor | None=None, *, axis: Int=-1, eps: float=1e-05) -> TensorT:
        """`(x - mean) / sqrt(var + eps) * weight + bias`, over the axes from `axis` to the last.

        The variance is the biased one. The parameters may be float32 beside a half `x`. A backend gets
        `axis` counted from the front. Unspecified: a row that holds an infinity, whose squares overflow
        the type that sums are held in, or that is constant while eps is 0.

        Args:
            x: A tensor of rank 1 or more.
            weight: The scale, in the shape of a row.
            bias: The shift, in the shape of a row.
            axis: The first of the axes that are normalised together. They run to the last.
            eps: Added to the variance, inside the square root.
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

    def log_softmax(self, /, x: TensorT, *, axis: Int=-1) -> TensorT:
        """`x - log(sum(exp(x)))` along `axis`.

        Adding a constant to a row costs no accuracy. The result stays finite where the probability
        underflows, and -inf gives -inf. A backend gets `axis` counted from the front. Unspecified: a
        row whose maximum is infinite, or whose incoming gradient holds an infinity.

        Args:
            x: A tensor of any rank.
            axis: The axis along which the results' exponentials add up to 1.
        """

    def matmul(self, /, x: TensorT, y: Tensor) -> TensorT:
        """`x @ y` as in NumPy: a product of matrices over the last two axes.

        The axes before those broadcast, and a gradient is summed over the ones that its input lacks.
        A vector counts as one row of `x` or one column of `y`, and that axis is then dropped. A sum
        of no terms is 0.

        Args:
            x: Matrices as (..., rows, depth), or one vector as (depth,).
            y: Matrices as (..., depth, columns), or one vector as (depth,).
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

    def resize(self, /, x: TensorT, size: Ints, *, mode: str='nearest', coordinates: str | None=None, rounding: str='floor', scale: float | Sequence[float] | None=None, layout: str='NCHW') -> TensorT:
        """Images resampled to `size`, with no antialiasing.

        Along an axis of `n` inputs, with `s = scale` or else `size / n`, output `i` lies at:

            asymmetric            i / s
            half_pixel            (i + 0.5) / s - 0.5
            pytorch_half_pixel    the same, but 0 if there is one output
            half_pixel_symmetric  (i + 0.5 - size / 2) / s + n / 2 - 0.5
            align_corners         i * (n - 1) / (size - 1), and 0 if there is one output

        These are ONNX's names: torch's own bilinear is `half_pixel`, even for one output. A place
        outside the input moves to its edge. Nearest takes the input that `rounding` picks, and
        bilinear weighs the two on either side. Places may be computed in float32. So within that error
        of a boundary nearest may take either input, unless the step is a power of two, or a whole
        factor that float32 applies exactly. Unspecified: bilinear beside an infinity, or with a weight
        of 0 on NaN, or between inputs whose difference overflows.

        Args:
            x: A batch of images, of rank 4.
            size: The result's (height, width), or one int for both.
            mode: "nearest" or "bilinear".
            coordinates: Where the outputs lie. None means "asymmetric" for nearest, and "half_pixel" for bilinear.
            rounding: For nearest: "floor", "ceil", "round_prefer_floor" or "round_prefer_ceil".
            scale: The (height, width) factors that place the outputs, if not size / input size.
            layout: "NCHW" has the channels on axis 1, and "NHWC" on the last axis.
        """

    def rms_norm(self, /, x: TensorT, weight: Tensor | None=None, *, axis: Int=-1, eps: float=1e-06) -> TensorT:
        """`x / sqrt(mean(x * x) + eps) * weight`, over the axes from `axis` to the last.

        The weight may be float32 beside a half `x`. A backend gets `axis` counted from the front.
        Unspecified: a row that holds an infinity, whose squares overflow the type that sums are held
        in, or that is all zeros while eps is 0.

        Args:
            x: A tensor of rank 1 or more.
            weight: The scale, in the shape of a row.
            axis: The first of the axes that are normalised together. They run to the last.
            eps: Added to the mean square, inside the square root.
        """

    def sigmoid(self, /, x: TensorT) -> TensorT:
        """`1 / (1 + exp(-x))`, for any rank. Small results keep their digits.

        Args:
            x: A tensor of any rank.
        """

    def silu(self, /, x: TensorT) -> TensorT:
        """`x * sigmoid(x)`, also called swish, for any rank. Small results keep their digits.

        Unspecified: the value at -inf, and the gradient at the infinities and where `grad * x`
        overflows.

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

    def tanh(self, /, x: TensorT) -> TensorT:
        """The hyperbolic tangent, for any rank. Small results keep their digits.

        Args:
            x: A tensor of any rank.
        """
