"""The first parameters and statistics: seeded, from a safetensors file or from Hugging Face."""

import math
import re
from pathlib import Path

import numpy as np

from opspec.files import InputError
from opspec.spec.dtypes import FLOATS, Array, round_to
from opspec_conformance.formats.tensorfile import read_tensors
from opspec_conformance.resnet.network import Network
from opspec_conformance.resnet.settings import DEPTHS, Settings

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CHECKPOINT_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".pdparams", ".ckpt", ".npz")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")
_RANGES = {
    "weight": (0.5, 1.5),
    "bias": (-0.2, 0.2),
    "running_mean": (-0.2, 0.2),
    "running_var": (0.5, 1.5),
}


def seeded_weights(network: Network, seed: int) -> dict[str, Array]:
    """He-scaled filters. No per-channel value is 0 or 1, which would hide a fault in its use."""
    random = np.random.default_rng([seed, 0])
    branch_ends = {f"{layer.sources[0]}.weight" for layer in network.layers if layer.op == "add"}
    weights = {}
    for name, shape in (network.parameters | network.statistics).items():
        if len(shape) > 1:
            limit = math.sqrt((6 if len(shape) == 4 else 1) / math.prod(shape[1:]))
            low, high = -limit, limit
        else:
            low, high = _RANGES[name.rpartition(".")[2]]
        # Damped branches keep the deepest networks finite in eval mode.
        scale = 0.25 if name in branch_ends else 1.0
        weights[name] = (random.random(shape, np.float32) * (high - low) + low) * scale
    return weights


def read_weights(source: str) -> dict[str, Array]:
    """The tensors of a file, of a folder's model.safetensors or of a Hugging Face model."""
    path = Path(source).expanduser()
    if path.is_dir():
        path = path / "model.safetensors"
    elif not path.exists():
        if not _HUB_NAME.fullmatch(source) or source.lower().endswith(_CHECKPOINT_ENDINGS):
            raise InputError(f"no such weights file: {source}")
        path = _download(source)
    tensors = read_tensors(path)[0]
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in tensors):
            tensors = {name.removeprefix(prefix): value for name, value in tensors.items()}
    return {name: value for name, value in tensors.items() if "num_batches_tracked" not in name}


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise InputError(
            f"{name} is not a file, and downloading it needs: pip install 'opspec[hub]'"
        ) from error
    try:
        return Path(hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a file, and Hugging Face gave no model.safetensors for it: {reason}"
        ) from error


def implied_settings(weights: dict[str, Array]) -> dict[str, int]:
    """The depth whose names fit best, and the number of classes."""

    def misfits(depth: int) -> int:
        network = Network(Settings(depth))
        return len(weights.keys() ^ (network.parameters | network.statistics).keys())

    implied = {"depth": min(DEPTHS, key=misfits)}
    if np.ndim(weights.get("fc.bias", 0)) == 1:
        implied["classes"] = len(weights["fc.bias"])
    return implied


def fit_weights(weights: dict[str, Array], network: Network, title: str) -> dict[str, Array]:
    """`weights` as float32, or an error that lists every tensor that does not fit."""
    shapes = network.parameters | network.statistics
    shared = {name: weights[name] for name in shapes if name in weights}
    floats = {name: round_to(w, "float32") for name, w in shared.items() if w.dtype.name in FLOATS}
    problems = {
        "missing": [name for name in shapes if name not in weights],
        "extra": [name for name in weights if name not in shapes],
        "misshapen": [
            f"{name} is {list(value.shape)}, not {list(shapes[name])}"
            for name, value in shared.items()
            if value.shape != shapes[name]
        ],
        "not floating": [name for name in shared if name not in floats],
        "not finite": [name for name, value in floats.items() if not np.isfinite(value).all()],
        "negative": [n for n, value in floats.items() if n.endswith("_var") and (value < 0).any()],
    }
    listed = [f"{kind}: {', '.join(names)}" for kind, names in problems.items() if names]
    if listed:
        raise InputError(f"the weights do not fit {title}; {'; '.join(listed)}")
    return floats
