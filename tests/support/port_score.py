"""The score of `opspec compare` on whole ports. From tests/: python -m support.port_score"""

import functools
import logging
import sys
import warnings
from collections import Counter

import torch

from opspec_conformance.compare.audit import Auditor
from opspec_conformance.compare.traces import report_on
from support import whole_ports
from support.porting_mistakes import MISTAKES

PORTS = ("paddle", "flax", "onnx")
DTYPES = ("float32", "bfloat16")
# What the message must hold to name each mistake's cause: one of these.
WORDS = {
    "norm-groups": ["groups 4 against 2"],
    "group-norm-eps": ["eps 1e-05 against 1e-06"],
    "relu-for-silu": ["silu against relu"],
    "same-padding": ["padding ((1, 1), (1, 1)) against ((0, 1), (0, 1))"],
    "reflect-padding": ["zeros against reflect", "constant against reflect"],
    "dilation": ["dilation (1, 1) against (2, 2)"],
    "align-corners": ["half_pixel against align_corners"],
    "nearest-resize": ["bilinear against nearest"],
    "skip-order": ["concat takes its inputs in another order"],
    "sin-cos-order": ["concat takes its inputs in another order"],
    "frequency-shift": ["8 against 7"],
    "double-scale": ["the scale is twice A's"],
    "no-residual": ["add (mid) runs only in A"],
    "max-pool": ["A runs avg_pool2d (pool) and B runs max_pool2d"],
    "pool-divisor": ["count_include_pad True against False"],
    "no-bias": ["bias is present only in A"],
    "flipped-kernel": ["weight is flipped"],
    "transposed-kernel": ["weight is transposed"],
    "transposed-weight": ["weight is transposed"],
    "detached-skip": ["is detached"],
    "frozen-norm": ["is not trained", "is detached"],
    "tanh-gelu": ["exact GELU against tanh"],
    "quick-gelu": ["exact GELU against quick"],
    "layer-norm-eps": ["eps 1e-12 against 1e-06"],
    "rms-norm": ["layer norm against RMS norm"],
    "unbiased-variance": ["B divides by the unbiased variance"],
    "scale-by-width": ["the scale is half of A's"],
    "no-mask": ["mask is present only in A"],
    "causal": ["causal False against True"],
    "heads": ["heads 4 against 2"],
    "softmax-axis": ["axis 3 against 2"],
    "position-offset": ["shifted by 1"],
    "embedding-scale": ["the scale is 4 times A's"],
    "key-for-value": ["weight differs"],
    "default-norm": ["weight is all ones in B"],
    "swapped-outputs": ["in another order"],
    "untied-head": ["are not tied in B"],
}


@functools.cache
def original(model, dtype, backward):
    return whole_ports.trace_of(model, "torch", dtype, backward)


def compared(model, port, dtype, backward, mistake=None):
    trace = whole_ports.trace_of(model, port, dtype, backward, mistake)
    # Without oneDNN's bfloat16, torch's own transposed convolution sums in that type.
    unfolds = dtype == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    auditor = Auditor(accept=["narrow-sums"] * (unfolds and model == "unet"))
    return report_on([original(model, dtype, backward), trace], auditor)


def marks(mistake, report):
    """Whether it was found, at its layer and at no other, and with its cause."""
    layer = MISTAKES[mistake].layer
    places = {found.layer.partition(" [")[0] for found in report.differences}
    # What the model does outside any layer is named by its op, and by the layer before it.
    after = all(f"between {layer} " in found.message for found in report.differences)
    at_outputs = not layer and all(place.startswith("output") for place in places)
    is_placed = bool(places) and (places == {layer} or at_outputs or (len(places) == 1 and after))
    text = " ".join(found.message for found in report.differences)
    return bool(places), is_placed, is_placed and any(words in text for words in WORDS[mistake])


def score(port, dtype):
    counts = Counter()
    for model in whole_ports.MODELS:
        for backward in (False,) if port.startswith("onnx") else (False, True):
            report = compared(model, port, dtype, backward)
            counts.update(faithful=1, passed=not report.verdict)
            if report.verdict:
                print(f"  {model}:", *report.differences[:2], *report.undecided, flush=True)
        for mistake in whole_ports.mistakes_of(model, port, backward=True):
            report = compared(model, port, dtype, MISTAKES[mistake].only_backward, mistake)
            found, placed, named = marks(mistake, report)
            counts.update(mistakes=1, found=found, placed=placed, named=named)
            if not named:
                print(f"  {mistake}:", *report.differences[:3], sep="\n    ", flush=True)
    return counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for port in sys.argv[1:] or PORTS:
        for dtype in DTYPES:
            print(port, dtype, dict(score(port, dtype)), flush=True)
