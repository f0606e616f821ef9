import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding
from opspec.trace.recording import Sighting
from opspec_paddle.ops._shared import ints


def seen(x: Tensor, shape: Sequence[int]) -> Sighting:
    # 0 copies the size of that axis.
    sizes = [size or x.shape[axis] for axis, size in enumerate(ints(shape))]
    return Sighting("reshape", (x,), {"shape": sizes})


def seen_flatten(x: Tensor, start: int, stop: int) -> Sighting:
    sizes = list(x.shape)
    shape = (*sizes[:start], math.prod(sizes[start : stop + 1]), *sizes[stop + 1 :])
    return Sighting("reshape", (x,), {"shape": shape})


RESHAPE = Binding(
    "reshape",
    lambda x, *, shape: paddle.reshape(x, list(shape)),
    recorded={("reshape", "reshape_"): seen, ("flatten", "flatten_"): seen_flatten},
)
