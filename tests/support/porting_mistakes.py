"""The mistakes that `whole_ports` can plant, each with the torch layer that is guilty."""

from typing import NamedTuple


class Mistake(NamedTuple):
    model: str
    layer: str
    cause: str  # the original against the port
    only_backward: bool = False


def _unet(*fields):
    return Mistake("unet", *fields)


def _transformer(*fields):
    return Mistake("transformer", *fields)


MISTAKES = {
    "norm-groups": _unet("mid.norm", "groups 4 against 2"),
    "group-norm-eps": _unet("down.norm1", "eps 1e-5 against 1e-6"),
    "relu-for-silu": _unet("down.act2", "SiLU against ReLU"),
    "same-padding": _unet("reduce", "padding 1 against (0, 1)"),
    "reflect-padding": _unet("stem", "padding with zeros against reflection"),
    "dilation": _unet("merge.conv1", "dilation 1 against 2"),
    "align-corners": _unet("resize", "half-pixel coordinates against aligned corners"),
    "nearest-resize": _unet("resize", "bilinear against nearest"),
    "skip-order": _unet("join", "the concatenated tensors are swapped"),
    "sin-cos-order": _unet("time.waves", "sines and cosines are swapped"),
    "frequency-shift": _unet("time.waves", "frequencies divided by 8 against 7"),
    "double-scale": _unet("mid", "the attention's scale is twice the original's"),
    "no-residual": _unet("mid", "the residual is not added"),
    "max-pool": _unet("pool", "average against maximum"),
    "pool-divisor": _unet("pool", "the padding counts in the divisor against not"),
    "no-bias": _unet("down.conv2", "the bias is missing"),
    "flipped-kernel": _unet("up", "the weight is flipped"),
    "transposed-kernel": _unet("down.conv1", "the weight's height and width are swapped"),
    "transposed-weight": _unet("time.fc2", "the weight is transposed"),
    "detached-skip": _unet("join", "no gradient passes through the skip", True),
    "frozen-norm": _unet("merge.norm2", "the parameters get no gradient", True),
    "tanh-gelu": _transformer("blocks.0.act", "exact GELU against tanh"),
    "quick-gelu": _transformer("blocks.1.act", "exact GELU against x * sigmoid(1.702 x)"),
    "layer-norm-eps": _transformer("blocks.1.norm1", "eps 1e-12 against 1e-6"),
    "rms-norm": _transformer("blocks.0.norm2", "layer norm against RMS norm"),
    "unbiased-variance": _transformer("norm", "biased variance against unbiased"),
    "scale-by-width": _transformer("blocks.0.attention", "scale 1/sqrt(4) against 1/sqrt(16)"),
    "no-mask": _transformer("blocks.1.attention", "the mask is ignored"),
    "causal": _transformer("blocks.0.attention", "not causal against causal"),
    "heads": _transformer("blocks.1.attention", "heads 4 against 2"),
    "softmax-axis": _transformer("blocks.0.attention", "softmax over keys against queries"),
    "position-offset": _transformer("positions", "positions start at 0 against 1"),
    "embedding-scale": _transformer("words", "the embeddings are multiplied by 4"),
    "key-for-value": _transformer("blocks.1.attention.value", "it has the weights of the key"),
    "default-norm": _transformer("blocks.0.norm1", "its weight was not loaded"),
    "swapped-outputs": _transformer("", "the outputs are swapped"),
    "untied-head": _transformer("head", "the head is not tied to the embedding", True),
}


def planted(mistake, path):
    """The mistake, if it lies in this very layer."""
    return mistake if mistake and MISTAKES[mistake].layer == path else None


def miscarried(weights, mistake):
    """torch's weights, after the mistakes that are made while they are carried over."""
    weights, layer = dict(weights), mistake and MISTAKES[mistake].layer
    key = f"{layer}.weight"
    if mistake == "flipped-kernel":
        weights[key] = weights[key][..., ::-1, ::-1].copy()
    elif mistake in ("transposed-kernel", "transposed-weight"):
        weights[key] = weights[key].swapaxes(-1, -2).copy()
    elif mistake == "key-for-value":
        weights[key] = weights[key.replace("value", "key")]
    elif mistake == "default-norm":
        weights[key] = (weights[key] * 0 + 1).astype(weights[key].dtype)
    elif mistake == "no-bias":
        del weights[f"{layer}.bias"]
    elif mistake == "untied-head":
        weights[key] = weights["words.weight"]
    return weights
