"""The name and the rule of each ATen operator. The rules read the schema's argument names."""

from collections.abc import Mapping, Sequence
from typing import Any

from opspec import lowering
from opspec.lowering import moves
from opspec_torch.recorder.aten import experts, fused, ragged

# For a rule, the operators that follow it under another name.
_ALSO = {
    "view": "unsafe_view reshape_alias squeeze unsqueeze alias clone lift_fresh lift_fresh_copy",
    "split": "split_with_sizes unsafe_split unsafe_split_with_sizes",
    "transpose": "t",
    "ones": "ones_like new_ones",
    "full": "full_like new_full fill zeros zeros_like new_zeros zero empty empty_like new_empty "
    "empty_permuted empty_strided new_empty_strided",
    "cast": "to_copy",
    "constant_pad": "constant_pad_nd",
    "reflect_pad": "reflection_pad1d reflection_pad2d reflection_pad3d",
    "replicate_pad": "replication_pad1d replication_pad2d replication_pad3d",
    "index": "unsafe_index",
    "index_put": "index_put_impl unsafe_index_put",
    "scatter": "scatter_reduce",
    "bitwise_left_shift": "lshift ilshift",
    "bitwise_right_shift": "rshift irshift",
    "clamp": "clamp_min clamp_max hardtanh",
    "all": "is_all_true",
    "any": "is_any_true",
    "sign": "sgn",
    "vector_norm": "linalg_vector_norm",
    "matmul": "mm bmm mv dot",
    "batch_norm": "native_batch_norm native_batch_norm_legit native_batch_norm_legit_no_training "
    "cudnn_batch_norm",
    "layer_norm": "native_layer_norm",
    "group_norm": "native_group_norm",
    "max_pool2d": "max_pool2d_with_indices",
    "max_pool3d": "max_pool3d_with_indices",
    "nearest": "upsample_nearest1d upsample_nearest2d",
    "nearest_exact": "upsample_nearest_exact1d upsample_nearest_exact2d",
    "linear_resize": "upsample_linear1d upsample_bilinear2d",
    "antialiased_linear": "upsample_bilinear2d_aa",
    "antialiased_cubic": "upsample_bicubic2d_aa",
    "cdist": "cdist_forward",
    "nll_loss": "nll_loss_forward nll_loss2d_forward",
}
_RULE_NAMES = {name: name for name in lowering.RULES}
_RULE_NAMES |= {name: rule for rule, names in _ALSO.items() for name in names.split()}

RULES = {name: lowering.RULES[rule] for name, rule in _RULE_NAMES.items()} | fused.RULES
RULES |= experts.RULES | ragged.RULES
VIEWS = {name for name, rule in _RULE_NAMES.items() if rule in moves.VIEWS}
FILLS = {name for name, rule in _RULE_NAMES.items() if rule in moves.FILLS}


def named_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    schema = func._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | dict(kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def name_of(func: Any) -> str:
    """The same for each overload, in place or not."""
    name: str = func.overloadpacket.__name__.strip("_")
    return name if func.namespace == "aten" else f"{func.namespace}::{name}"
