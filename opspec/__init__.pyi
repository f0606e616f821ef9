# Generated from opspec/ops/ by `make docs`.
from opspec.runtime.backend import Backend as Backend
from opspec.errors import BackendError as BackendError
from opspec.runtime.frontend import Ops as Ops
from opspec.errors import SpecError as SpecError
from opspec.errors import Unsupported as Unsupported
from opspec.runtime.loading import load as load
from opspec.trace.on_ops import record as record

__all__ = ['Backend', 'BackendError', 'Ops', 'SpecError', 'Unsupported', 'load', 'record', 'add', 'avg_pool2d', 'batch_norm', 'conv2d', 'cross_entropy', 'elu', 'global_avg_pool2d', 'hswish', 'inplace_abn', 'leaky_relu', 'linear', 'max_pool2d', 'pad', 'relu', 'reshape', 'sigmoid', 'softmax']

_ops: Ops
add = _ops.add
avg_pool2d = _ops.avg_pool2d
batch_norm = _ops.batch_norm
conv2d = _ops.conv2d
cross_entropy = _ops.cross_entropy
elu = _ops.elu
global_avg_pool2d = _ops.global_avg_pool2d
hswish = _ops.hswish
inplace_abn = _ops.inplace_abn
leaky_relu = _ops.leaky_relu
linear = _ops.linear
max_pool2d = _ops.max_pool2d
pad = _ops.pad
relu = _ops.relu
reshape = _ops.reshape
sigmoid = _ops.sigmoid
softmax = _ops.softmax
