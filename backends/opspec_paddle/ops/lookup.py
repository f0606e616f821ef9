from collections.abc import Sequence

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.spec.dtypes import FLOATS
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import PADDLE, dtype_name


def stock_embedding(indices: Tensor, weight: Tensor, *, padding_index: int | None) -> Tensor:
    taken = indices if dtype_name(indices) == "int32" else indices.astype("int64")
    return F.embedding(taken, weight, padding_index)


@correction
def padding_row_looked_up(indices: Tensor, weight: Tensor, *, padding_index: int | None) -> Tensor:
    """`embedding` gives zeros for the padding index, whatever its row holds."""
    rows = stock_embedding(indices, weight, padding_index=padding_index)
    if padding_index is None:
        return rows
    is_padding = (indices.astype("int64") == padding_index).unsqueeze(-1)
    return paddle.where(is_padding, PADDLE.detach(weight)[padding_index], rows)


def seen_embedding(
    x: Tensor, weight: Tensor, padding_idx: int = -1, sparse: bool = False
) -> Sighting | None:
    attrs = {"padding_index": None if padding_idx < 0 else padding_idx}
    return None if sparse else Sighting("embedding", (x, weight), attrs)


def seen_concat(x: Sequence[Tensor], axis: int = 0, out: Tensor | None = None) -> Sighting | None:
    if len({part.dtype for part in x}) != 1 or dtype_name(x[0]) not in FLOATS:
        return None
    return Sighting("concat", tuple(x), {"axis": int(axis)})


EMBEDDING = Binding(
    "embedding", stock_embedding, padding_row_looked_up, {("embedding",): seen_embedding}
)
CONCAT = Binding(
    "concat",
    lambda *xs, axis: paddle.concat(list(xs), axis),
    recorded={("concat",): seen_concat},
)
