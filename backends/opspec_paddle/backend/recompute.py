"""What a layer must know of `recompute`, Paddle's activation checkpointing.

It runs a part of the model, the segment, twice: once in forward, and again in backward from the
same inputs. Any tensor may be one of those, so inside a segment a layer overwrites nothing.
"""

import paddle
from paddle import Tensor

from opspec.adapter_kit.layers import calling_frames

_PACKAGE = "paddle.distributed.fleet.recompute."


def in_segment() -> bool:
    """Whether `recompute` is running this code, or a `PyLayer` is, as in other libraries' forms."""
    for frame in calling_frames():
        code = frame.f_code
        if code.co_name in ("forward", "backward") and code.co_varnames[:1] == ("ctx",):
            return True
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGE):
            return True
    return False


def refuse_changes(y: Tensor) -> None:
    """Raise in backward if `y` has changed in place, which the non-reentrant form would miss."""
    if y.stop_gradient:
        return
    witness = paddle.Tensor(y.get_tensor(), y.place)
    witness._clear_data()  # it still shares y's count of changes, and holds no memory
    version = witness.inplace_version

    def check(_: Tensor) -> None:
        if witness.inplace_version != version:
            raise RuntimeError("inplace_abn's output was changed in place before backward")

    y.register_hook(check)
