"""Calls of Paddle's functions and layers, as expressions.

`x` and `y` are (2, 4, 5, 6), `p` lies between 0 and 1, `m` is a (4, 4) matrix, `s` is a (2, 4, 7)
signal, `v` is a (2, 2, 4, 5, 4) volume, `i` holds four indices below 4, and `r(*shape)` is new.

Left out are the calls that are opaque, and those whose kernels miss the spec (docs/recording.md).
"""

_UNARY = """abs neg sign exp expm1 sin cos tan atan sinh cosh asinh tanh erf square reciprocal floor
ceil round trunc frac isnan isinf isfinite stanh sinc deg2rad nan_to_num signbit clone assign mean
sum prod max min amax amin var std logsumexp argmax argmin argsort sort cumsum nansum nanmean tril
triu flatten squeeze zeros_like ones_like diff rot90 diagonal diag_embed count_nonzero
nonzero numel linalg.norm"""
_POSITIVE = "log log2 log10 log1p sqrt rsqrt asin acos atanh logit"
_BINARY = """add subtract multiply divide maximum minimum fmax fmin atan2 remainder floor_divide
logaddexp hypot dist equal not_equal less_than greater_equal inner copysign"""
_ACTIVATIONS = """relu relu6 celu selu gelu silu swish mish sigmoid hardsigmoid hardswish
hardtanh hardshrink softshrink tanhshrink softplus softsign log_sigmoid leaky_relu thresholded_relu
softmax log_softmax glu swiglu normalize dropout dropout2d alpha_dropout"""
_AFTER_A_NORM = "relu relu6 sigmoid tanh silu swish hard_swish"
_LOSSES = """mse_loss l1_loss smooth_l1_loss binary_cross_entropy_with_logits kl_div
sigmoid_focal_loss square_error_cost poisson_nll_loss soft_margin_loss cosine_similarity
multi_label_soft_margin_loss"""
_OTHERS = """
x + 2; 2 - x; x * 2.5; x / 3; 2 / x; x ** 2; p ** 1.5; 2 ** x; p ** y; x % 2; x // 2; -x; x @ r(6)
x + r(6); x - r(4, 1, 1); x * i[0]; x / r(); x > 0; (x > 0) & (y < 0); ~(x > 0); i / 2; i * 2.5
i // 2; -i % 3; i ** 2; i << 1; i >> 1; (i - 2) // 3; (x > 0).sum(); x.astype("float64") + y
x.astype("int32"); x.to("float64"); x.scale(2, 1, False); x.clip(-.5, .5); x.clip(min=0)
x.clip(r() - 3, r() + 3); paddle.lerp(x, y, .3); paddle.add(x, y, alpha=2)
paddle.divide(x, y, rounding_mode="floor"); paddle.add_n([x, y, x]); paddle.where(x > 0, x, y)
paddle.where(x > 0, 1.0, y); x.masked_fill(y > 0, -1e4); x.masked_select(y > 0)
x.masked_scatter(y > 0, y.flatten()); x.sum(1); x.sum([0, -1], keepdim=True); x.sum(dtype="float64")
x.mean(1); x.mean([2, 3]); x.mean([1, 2], True); s.mean([1, 2]); v.mean([2, 3]); s.mean([-2, -1])
x.max(2); x.amin([1, 2]); x.floor().max(1); x.floor().amax(1); x.prod(1); x.var(1, False); x.std(-1)
x.argmax(1, True); x.cumsum(2); x.cumprod(1); x.logsumexp([1, 2]); (x > 0).any(1); (x > 0).all()
x.topk(2); x.topk(2, 1, False); x.sort(1, True); x.norm(1, 2); x.norm(float("inf"), 1)
x.norm(3, -1, True); paddle.compat.max(x, 1); x.floor().maximum(y.floor())
x.floor().minimum(y.floor()); x.floor().clip(0, 1); x.floor().abs(); F.relu6(x.floor() * 3)
F.hardtanh(x.floor()); F.leaky_relu(x.floor()); F.hardswish(x.floor() * 3); x[0]; x[:, 1:3, ::2]
x[..., ::-1]; x[None, :, -1]; x[:, i]; x[0, :, i]; x[:, i, :, i]; x[:, i, i]; x[:, i, 0, i]
x[i[0] % 2]; x[:, i[0], :, i[1]]; x[:, [0, 2]]; x[x > 0]; x[:, i > 1]; x[:, :, 1][0]; put(x, 0, 1.0)
put(x, S[:, 1:3], y[:, :2]); put(x, S[:, i[:1]], 2.0); put(x, x > 0, 0.0); put(x, S[..., ::2], r(3))
put(x, S[0, :, 1], r(6)); x.clone().add_(y); x.clone().scale_(2); x.clone().exp_()
x.clone().clip_(0, 1); x.detach().clone().zero_(); x.clone().reshape_([2, -1])
x.detach().clone().fill_(2); x.clone().unsqueeze_(0); x.reshape([0, -1]); x.flatten(1, 2)
x.transpose([0, 2, 3, 1]); x.T; x.mT; x.unsqueeze([0, 2]); x.moveaxis(0, 2); x.view([8, -1])
x.split(2, 1); x.split([1, -1], 2); x.chunk(3, -1); x.unbind(1); x.unstack(0)
paddle.stack([x, y], -1); paddle.concat([x, y, x], 2); paddle.concat([i, i]); x.flip([1])
x.roll([1, -2], [2, 3]); x.roll(3); x.tile([2, 1]); m.expand([3, 4, 4]); r(6).expand_as(x)
x.repeat_interleave(2, 1); m.repeat_interleave(i, 0); x.gather(i, 1); x.index_select(i, 2)
m.gather_nd(i.reshape([2, 2])); m.index_sample(i[:, None]); m.take_along_axis(i[None], 0); x.take(i)
m.take_along_axis(i[:1, None], 1); m.put_along_axis(i[:, None], 2.0, 1); m.index_fill(i[:1], 0, 3.0)
m.put_along_axis(i[:, None], r(4, 1), 1, "add"); m.scatter(i[:1], r(1, 4))
m.scatter(i, r(4, 4), False); m.index_add(i, 1, r(4, 4)); m.index_put((i[:1], i[1:2]), r(1))
paddle.scatter_nd_add(m, i[:, None], r(4, 4)); paddle.slice(x, [1, 3], [1, -4], [9, -1])
paddle.strided_slice(x, [2], [4], [0], [-2]); paddle.strided_slice(x, [2], [-1], [-9], [-1])
paddle.crop(x, [1, 2, 2, 2], [1, 1, 0, 2]); x.unfold(3, 2, 2); paddle.meshgrid(r(3), r(2))
paddle.broadcast_tensors([r(1, 3), r(2, 1)]); paddle.outer(r(3), r(2)); paddle.dot(r(3), r(3))
paddle.mv(m, r(4)); paddle.mm(m, m); m @ m.T; paddle.bmm(s, s.mT)
paddle.matmul(x, y, transpose_y=True); paddle.matmul(m, s, True); paddle.addmm(r(4), m, m)
paddle.addmm(m, m, m, .5, 2); paddle.baddbmm(r(2, 4, 4), s, s.mT, 2, .5)
paddle.einsum("bhqd,bhkd->bhqk", x, y); paddle.einsum("...i,...i", x, y)
paddle.einsum("i,j->ij", r(2), r(3)); paddle.tensordot(x, y, [[2, 3], [2, 3]])
paddle.cdist(s, s + 1); paddle.bucketize(x, r(5).sort()); paddle.linspace(0, 1, 4) * m
paddle.eye(4) + m; paddle.full([4], 2.0) * m; paddle.full_like(x, 3); paddle.randn([4]) * m
paddle.to_tensor([1.0, 2, 3, 4]) * m; paddle.shape(x); F.one_hot(i, 5); F.embedding(i, m)
F.sequence_mask(i, 5); F.linear(x, r(6, 3), r(3)); F.linear(r(6), r(6, 3))
nn.Bilinear(4, 4, 3)(m, m); F.gelu(x, True); F.softmax(x, 1, "float64"); F.prelu(x, r(4))
F.prelu(x, r(1)); F.maxout(x, 2); F.softplus(x, 2, 1); F.hardsigmoid(x, .2, .4); F.celu(x, .5)
F.dropout(x, .3, mode="downscale_in_infer", training=False); F.dropout(F.relu(x), .5)
F.dropout(x.floor(), .5); F.dropout(x, 1.0); F.dropout(x, .5, axis=0)
nn.Conv1D(4, 6, 3, 2, 1, groups=2)(s); nn.Conv1D(7, 3, 2, padding="same", data_format="NLC")(s)
nn.Conv1D(4, 4, 3, padding=[2, 0], dilation=2, groups=4)(s); nn.Conv1DTranspose(4, 3, 3, 2, 1, 1)(s)
nn.Conv2D(4, 4, 3, padding=1, padding_mode="reflect")(x); nn.Conv2D(4, 4, 3, 2, "same", groups=4)(x)
F.conv2d(x, r(8, 1, 3, 3), r(8), groups=4); nn.Conv2DTranspose(4, 6, 3, 2, 1, 1, groups=2)(x)
nn.Conv2DTranspose(4, 4, 3, 2, "same", groups=4)(x)
nn.Conv2DTranspose(4, 2, 3, 2)(x[:, :, :5], [12, 13])
nn.Conv2DTranspose(6, 2, 2, data_format="NHWC")(x); nn.Conv3D(2, 3, 3, 2, 1)(v)
nn.Conv3D(4, 2, 2, data_format="NDHWC")(v); nn.Conv3DTranspose(2, 3, 2, 2)(v); nn.BatchNorm1D(4)(s)
nn.BatchNorm1D(4)(m); nn.BatchNorm1D(7, data_format="NLC")(s); nn.BatchNorm3D(2)(v)
nn.LayerNorm(6)(x); nn.LayerNorm([4, 7])(s); nn.GroupNorm(2, 4)(x); nn.GroupNorm(2, 4)(s)
nn.GroupNorm(2, 6, data_format="NHWC")(x); nn.InstanceNorm1D(4)(s); nn.InstanceNorm2D(4)(x)
nn.LocalResponseNorm(3)(x); nn.utils.weight_norm(nn.Linear(6, 2))(x)
nn.utils.spectral_norm(nn.Linear(6, 2))(x); F.max_pool1d(s, 3, 2, 1)
F.max_pool1d(s, 2, return_mask=True); F.avg_pool1d(s, 2, ceil_mode=True)
F.avg_pool2d(x, 3, 2, 1, exclusive=False); F.max_pool2d(x, 2, 2, "same")
F.avg_pool2d(x, 2, divisor_override=3); F.max_pool2d(x, 3, 2, ceil_mode=True); F.max_pool3d(v, 2)
F.avg_pool3d(v, 3, 2, 1); F.avg_pool3d(v, 3, 2, 1, exclusive=False); F.adaptive_avg_pool1d(s, 3)
F.adaptive_avg_pool1d(s, 1); F.adaptive_avg_pool2d(x, [3, 4]); F.adaptive_avg_pool2d(x, 2, "NHWC")
F.adaptive_avg_pool3d(v, 2); F.adaptive_max_pool1d(s, 3); F.adaptive_max_pool2d(x, 1)
F.adaptive_max_pool3d(v, 3); F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2)
F.interpolate(x, scale_factor=2); F.interpolate(x, [7, 4]); F.interpolate(x, scale_factor=1.7)
F.interpolate(x, [3, 2], mode="area"); F.interpolate(x, [7, 9], mode="bilinear")
F.interpolate(x, scale_factor=1.7, mode="bilinear")
F.interpolate(x, [7, 9], mode="bilinear", align_corners=True)
F.interpolate(x, [7, 9], mode="bilinear", align_mode=1); F.interpolate(x, paddle.to_tensor([3, 8]))
F.interpolate(x, [7, 4], mode="bicubic")
F.interpolate(x, [7, 4], mode="bicubic", align_corners=True)
F.interpolate(x, scale_factor=1.7, mode="bicubic"); F.interpolate(s, [9], mode="linear")
F.interpolate(s, scale_factor=1.5, mode="linear", align_corners=True); F.interpolate(v, [5, 3, 7])
F.interpolate(v, [5, 3, 7], mode="trilinear"); F.interpolate(x, [3, 8], data_format="NHWC")
F.grid_sample(x, r(2, 3, 3, 2)); F.grid_sample(x, r(2, 3, 3, 2), align_corners=False)
F.grid_sample(x, r(2, 3, 3, 2), padding_mode="border"); F.affine_grid(r(2, 2, 3), [2, 1, 3, 4])
F.affine_grid(r(2, 2, 3), [2, 1, 3, 4], False); F.pad(s, [1, 2], "reflect")
F.pad(x, [1, 0, 2, 1], "circular"); F.pad(v, [1] * 6, "replicate"); F.pad(m, [1, 0, 0, 2])
F.pad(i, [1, 1]); F.pad(x, [1, 2]); F.unfold(x, 2, 2, 1); F.pixel_shuffle(x, 2)
F.pixel_unshuffle(x[:, :, :4], 2); F.channel_shuffle(x, 2, "NHWC"); F.temporal_shift(x, 2)
F.scaled_dot_product_attention(p, y, x); nn.TransformerEncoderLayer(7, 1, 5, activation="gelu")(s)
nn.Transformer(7, 1, 1, 1, 5, 0.0)(s, s); nn.LSTM(7, 3, 2, "bidirect")(s); nn.GRU(7, 3)(s)
nn.SimpleRNN(7, 3, activation="relu")(s)
nn.LSTM(7, 3, direction="bidirect")(s, sequence_length=i[:2] + 1); nn.RNN(nn.GRUCell(7, 3))(s)
nn.LSTMCell(4, 3)(m); F.cross_entropy(m, i); F.cross_entropy(m, i[:, None], reduction="sum")
F.cross_entropy(m, i, ignore_index=1); F.cross_entropy(m, put(i, 0, -100))
F.cross_entropy(m, i, r(4).abs()); F.cross_entropy(m, i, r(4).abs(), ignore_index=1)
F.cross_entropy(m, i, label_smoothing=.1); F.cross_entropy(m, F.softmax(m.T), soft_label=True)
F.cross_entropy(s, i.tile([2, 1]), reduction="none"); F.cross_entropy(s, i.tile([2, 1]))
F.cross_entropy(x, (p[:, 0] * 4).astype("int64"), axis=1)
F.cross_entropy(F.softmax(m), i, use_softmax=False); F.softmax_with_cross_entropy(m, i[:, None])
F.nll_loss(m, i, r(4).abs(), 1); F.nll_loss(x, (p[:, 0] * 4).astype("int64"), reduction="none")
F.binary_cross_entropy(p, (x > 0).astype(p.dtype)); F.smooth_l1_loss(x, y, delta=.5)
F.kl_div(x, p, "batchmean")
F.binary_cross_entropy_with_logits(x, p.detach(), pos_weight=r(6).abs().detach())
F.log_loss(p[0, 0, :, :1], p[1, 0, :, :1].detach()); F.margin_ranking_loss(x, y, y.sign())
F.triplet_margin_loss(m, m.T, r(4, 4)); F.dice_loss(F.softmax(m), i[:, None])
F.cosine_embedding_loss(m, m.T, i % 2 * 2 - 1); F.hinge_embedding_loss(x, y.sign())
F.label_smooth(p); F.pairwise_distance(m, m.T); F.gaussian_nll_loss(x, y, p)
F.multi_margin_loss(m, i)
"""


def listed(text):
    return [call.strip() for line in text.strip().splitlines() for call in line.split(";")]


CALLS = [
    *(f"paddle.{name}(x)" for name in _UNARY.split()),
    *(f"paddle.{name}(p)" for name in _POSITIVE.split()),
    *(f"paddle.{name}(x, y)" for name in _BINARY.split()),
    *(f"F.{name}(x)" for name in _ACTIVATIONS.split()),
    *(f"F.{name}(x, p.detach())" for name in _LOSSES.split()),
    *listed(_OTHERS),
    *(f"nn.BatchNorm(4, {name!r})(x)" for name in _AFTER_A_NORM.split()),
]
