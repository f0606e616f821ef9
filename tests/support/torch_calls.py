"""Calls of torch's functions and layers, as expressions. `support.paddle_calls` has the names."""

from support.paddle_calls import listed

_ACTIVATIONS = """relu6 celu selu mish hardtanh hardshrink softshrink tanhshrink softplus softsign
logsigmoid softmin glu normalize dropout dropout2d alpha_dropout gumbel_softmax"""
_LOSSES = """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits kl_div
poisson_nll_loss soft_margin_loss cosine_similarity multilabel_soft_margin_loss pairwise_distance"""
_OTHERS = """
2 - x; x / 3; 2 / x; x ** 2; x ** 3; p ** 1.5; 2 ** x; p ** y; p.rsqrt(); p.logit(); x.erf()
x.exp(); x.sin(); x.atan2(y); x * i[0]; x.lerp(y, .3); x.lerp(y, p); x.addcmul(y, p, value=2)
x.addcdiv(y, p); x.add(y, alpha=3); x.sub(y, alpha=.1); x.clamp(-1, 1); x.fmax(y); x.logaddexp(y)
p.xlogy(p); x % 2; x.nan_to_num(); torch.where(x > 0, x, -1.0); x.masked_fill(y > 0, -1e4)
x.masked_scatter(y > 0, y); x.sum(); x.sum(1); x.mean(); x.mean((0, -1)); x.var(1); x.std()
torch.var_mean(x, -1); p.prod(1); x.amax(1); x.max(2); x.floor().max(); x.topk(2); x.sort(1)
x.cumsum(2); p.cumprod(1); x.logsumexp(1); x.norm(); x.norm(dim=1); x.norm(3, -1)
x.softmax(1, torch.float32); F.softmax(x, 1, dtype=torch.float64)
torch.softmax(x, 1, torch.float64); x.log_softmax(1, torch.float32); x[:, i]; x[0, :, i]; x[x > 0]
x[:, i, :, i]; x.index_select(1, i); m.gather(1, i.expand(4, 4)); m.index_add(0, i, m.T)
x.roll(1, 2); m.scatter_reduce(0, i.expand(4, 4), m.T, "amax", include_self=False)
x.repeat(2, 1, 1, 1); x.flip(1); m.scatter_reduce(0, i.expand(4, 4), m.T, "mean")
x.repeat_interleave(3, 1); r(6).expand_as(x); x.tril(); x.diagonal(); x.unfold(3, 3, 1)
x.as_strided((3, 3), (2, 1)); torch.stack(x.unbind(1), -1); x + r(6); put(x, 0, 1.0)
put(x, S[:, 1:3], y[:, :2]); put(x, x > 0, 0.0); put(torch.empty_like(m), i.argsort(), m)
torch.einsum("bhqd,bhkd->bhqk", x, y); torch.addmm(r(4), m, m); torch.baddbmm(m, s, s.mT, beta=.5)
torch.addbmm(m, s, s.mT); torch.cdist(s, s + 1, 1); torch.cdist(s, s + 1); torch.outer(r(3), r(2))
torch.bucketize(x, r(5).sort()[0]); i.bincount(); i.float().histc(4, 0, 3); F.one_hot(i, 5)
F.grouped_mm(r(6, 8), r(3, 8, 8), offs=torch.tensor([2, 2, 6], dtype=torch.int32)); F.prelu(x, r(4))
F.softplus(x, 2, 1); F.conv1d(s, r(6, 2, 3), r(6), 2, 1, groups=2)
F.conv1d(s, r(2, 4, 2), padding="same"); F.conv_transpose1d(s, r(4, 3, 3), None, 2, 1, 1)
F.conv3d(v, r(3, 2, 3, 3, 3), r(3), 2, 1); F.conv_transpose3d(v, r(2, 3, 2, 2, 2), stride=2)
F.conv2d(x[0], r(3, 4, 2, 2)); F.local_response_norm(x, 3); F.instance_norm(s)
F.batch_norm(s, None, None, r(4), r(4), True); F.rms_norm(x, [6], r(6))
torch._weight_norm(x, r(2, 1, 1, 1)); F.max_pool1d(s, 3, 2, 1); F.avg_pool1d(s, 2, ceil_mode=True)
F.max_pool3d(v, 2); F.avg_pool3d(v.float(), 3, 2, 1); F.lp_pool2d(p, 2, 2)
F.adaptive_avg_pool1d(s, 3); F.adaptive_avg_pool2d(x, (3, 4)); F.adaptive_avg_pool3d(v, 2)
F.adaptive_max_pool2d(x, (2, 4)); F.interpolate(x, (7, 4), mode="nearest-exact")
F.interpolate(s, scale_factor=1.7, mode="nearest-exact"); F.interpolate(s, 9, mode="linear")
F.interpolate(x, (7, 4), mode="bicubic"); F.interpolate(v, (5, 3, 7))
F.interpolate(x.float(), (7, 3), mode="bicubic", antialias=True)
F.interpolate(v, (5, 3, 7), mode="trilinear")
F.interpolate(x.float(), (3, 4), mode="bilinear", antialias=True)
F.interpolate(x, (3, 2), mode="area"); F.grid_sample(x, r(2, 3, 3, 2).tanh(), align_corners=False)
F.affine_grid(r(2, 2, 3), [2, 1, 3, 4], False); F.pad(s, (1, 2), "reflect"); F.unfold(x, 2, 1, 1)
F.fold(s, (2, s.shape[2] + 1), 2); F.pixel_shuffle(x, 2)
F.scaled_dot_product_attention(x, y, p, dropout_p=.5)
F.scaled_dot_product_attention(s, s, s, is_causal=True)
F.scaled_dot_product_attention(x, y[:1], p[:1]); F.cross_entropy(m, i, ignore_index=1)
F.nll_loss(m, i); F.cross_entropy(m, i, r(4).abs().detach())
F.cross_entropy(m, i, label_smoothing=.1); F.cross_entropy(x, p)
F.cross_entropy(x, (p[:, 0] * 4).long(), reduction="none"); F.binary_cross_entropy(p, (x > 0).to(p))
F.binary_cross_entropy_with_logits(x, (x > 0).to(x), pos_weight=p[0].detach() * 9, reduction="none")
F.binary_cross_entropy_with_logits(x, (x > 0).to(x)); F.margin_ranking_loss(x, y, y.sign())
F.triplet_margin_loss(m, m.T, r(4, 4)); F.gaussian_nll_loss(x, y, p)
F.cosine_embedding_loss(m, m.T, i % 2 * 2 - 1)
torch.view_as_real(torch.view_as_complex(m.view(4, 2, 2).float()) * torch.polar(*r(2, 2).float()))
(torch.complex(x.float(), y.float()).transpose(-1, 1)[..., 1:] * r(1).float() - r(3).float()).imag
F.bilinear(m, m.T, r(3, 4, 4), r(3)); F.embedding_bag(i, m, torch.tensor([0, 1, 1]))
F.embedding_bag(i[None], m, mode="sum", per_sample_weights=r(1, 4))
(torch.complex(x.float(), y.float()) * 2j).real; F.pad(x, (2, 2, 2, 2), "replicate")
F.pad(x, (2, 2, 2, 2), "reflect")
"""
CALLS = [
    *(f"F.{name}(x)" for name in _ACTIVATIONS.split()),
    *(f"F.{name}(x, p.detach())" for name in _LOSSES.split()),
    *listed(_OTHERS),
]
