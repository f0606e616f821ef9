"""The ops of transformers and U-Nets against every ONNX node test that they can express."""

import numpy as np

import opspec
from support.onnx_nodes import run_node_tests

MODULES = (
    *("matmul", "attention", "layernormalization", "rmsnormalization", "groupnormalization"),
    *(
        "instance_normalization",
        "logsoftmax",
        "gelu",
        "swish",
        "tanh",
        "hardsigmoid",
        "convtranspose",
    ),
    *("resize", "gather", "concat"),
)


def in_heads(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def attention(a, q, k, v, mask=None, past_k=None, past_v=None, lengths=None):
    """A cache, and what shifts or narrows the causal mask, become other tensors."""
    if a.get("softcap", 0) or any("window" in name for name in a):
        return None
    rank, q = q.ndim, in_heads(q, a.get("q_num_heads"))
    k, v = (in_heads(x, a.get("kv_num_heads")) for x in (k, v))
    shift, causal, kept, bias = 0, bool(a.get("is_causal")), None, None
    if past_k is not None:
        shift, k, v = past_k.shape[2], *(np.concatenate(x, 2) for x in ((past_k, k), (past_v, v)))
    keys = np.arange(k.shape[2])
    if mask is not None:
        missing = [(0, 0)] * (mask.ndim - 1) + [(0, len(keys) - mask.shape[-1])]
        if mask.dtype == bool:
            kept = np.pad(mask, missing)
        else:
            bias = np.pad(mask, missing, constant_values=-np.inf).astype(q.dtype)
    if lengths is not None:
        ends = lengths[:, None, None, None]
        shift, kept = ends - q.shape[2], (keys < ends) & (True if kept is None else kept)
    if causal and np.any(shift):
        seen = keys <= np.arange(q.shape[2])[:, None] + shift
        causal, kept = False, seen & (True if kept is None else kept)
    y = opspec.attention(q, k, v, kept, bias, scale=a.get("scale"), causal=causal)
    return y if rank == 4 else y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)


def trailing_norm(function):
    return lambda a, *tensors: function(
        *tensors, axis=a.get("axis", -1), eps=a.get("epsilon", 1e-5)
    )


def group_norm(a, x, *parameters):
    groups = a.get("num_groups", x.shape[1])
    return opspec.group_norm(x, *parameters, groups=groups, eps=a.get("epsilon", 1e-5))


def conv_transpose(a, x, w, bias=None):
    """1-D runs as 2-D of height 1. 3-D is outside the spec."""
    if x.ndim == 3:
        fills = {"strides": 1, "dilations": 1, "output_padding": 0}
        lifted = {key: [fill, *a[key]] for key, fill in fills.items() if key in a}
        return conv_transpose(a | lifted, x[:, :, None], w[:, :, None], bias)[:, :, 0]
    if x.ndim > 4:
        return None
    pads, stride, dilation = a.get("pads", [0] * 4), a.get("strides", 1), a.get("dilations", 1)
    more = a.get("output_padding", 0)
    if "output_shape" in a:
        whole = (np.array(x.shape[2:]) - 1) * stride + (np.array(w.shape[2:]) - 1) * dilation + 1
        more = (a["output_shape"] - whole).tolist()
    padding = "same" if a.get("auto_pad") == b"SAME_UPPER" else (pads[::2], pads[1::2])
    attrs = {"stride": stride, "dilation": dilation, "groups": a.get("group", 1)}
    return opspec.conv_transpose2d(x, w, bias, padding=padding, output_padding=more, **attrs)


def resize(a, x, roi=None, scales=None, sizes=None):
    mode = {b"nearest": "nearest", b"linear": "bilinear"}.get(a.get("mode", b"nearest"))
    coordinates = a.get("coordinate_transformation_mode", b"half_pixel").decode()
    if mode is None or a.get("antialias") or coordinates == "tf_crop_and_resize":
        return None
    axes, old = list(a.get("axes", range(4))), np.array(x.shape[2:])
    given = (scales if sizes is None else sizes)[[axes.index(2), axes.index(3)]]
    scale, size = (given.tolist(), np.floor(old * given)) if sizes is None else (None, given)
    if policy := {b"not_larger": min, b"not_smaller": max}.get(a.get("keep_aspect_ratio_policy")):
        scale = float(policy(size / old))
        size = np.floor(old * scale + 0.5)
    attrs = {"mode": mode, "coordinates": coordinates, "scale": scale}
    if mode == "nearest":
        attrs["rounding"] = a.get("nearest_mode", b"round_prefer_floor").decode()
    return opspec.resize(x, size.astype(int).tolist(), **attrs)


def gather(a, table, indices):
    if a.get("axis", 0) or (indices < 0).any():
        return None
    rows = opspec.embedding(indices, table.reshape(len(table), -1))
    return rows.reshape(*indices.shape, *table.shape[1:])


TRANSLATIONS = {
    "MatMul": lambda a, x, y: opspec.matmul(x, y),
    "Attention": attention,
    "LayerNormalization": trailing_norm(opspec.layer_norm),
    "RMSNormalization": trailing_norm(opspec.rms_norm),
    "GroupNormalization": group_norm,
    "InstanceNormalization": group_norm,
    "LogSoftmax": lambda a, x: opspec.log_softmax(x, axis=a.get("axis", -1)),
    "Gelu": lambda a, x: opspec.gelu(x, approximate=a.get("approximate", b"none").decode()),
    "Swish": lambda a, x: opspec.silu(x) if a.get("alpha", 1) == 1 else None,
    "Tanh": lambda a, x: opspec.tanh(x),
    "HardSigmoid": lambda a, x: opspec.hardsigmoid(
        x, slope=a.get("alpha", 0.2), offset=a.get("beta", 0.5)
    ),
    "ConvTranspose": conv_transpose,
    "Resize": resize,
    "Gather": gather,
    "Concat": lambda a, *xs: opspec.concat(*xs, axis=a["axis"]),
}


def test_every_applicable_node_test():
    ran = run_node_tests(MODULES, TRANSLATIONS)
    assert ran.keys() == TRANSLATIONS.keys()
    assert sum(ran.values()) >= 190
