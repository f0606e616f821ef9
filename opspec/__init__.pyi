# Generated from opspec/ops/ by `make docs`.
from opspec.runtime.backend import Backend as Backend
from opspec.errors import BackendError as BackendError
from opspec.runtime.frontend import Ops as Ops
from opspec.errors import SpecError as SpecError
from opspec.errors import Unsupported as Unsupported
from opspec.declaring.op import declare as declare
from opspec.runtime.loading import load as load
from opspec.trace.on_ops import record as record

__all__ = ['Backend', 'BackendError', 'Ops', 'SpecError', 'Unsupported', 'declare', 'load', 'record', 'hswish', 'conv2d', 'pad', 'max_pool2d', 'batch_norm', 'inplace_abn', 'add', 'attention', 'avg_pool2d', 'concat', 'conv_transpose2d', 'cross_entropy', 'elu', 'embedding', 'gelu', 'global_avg_pool2d', 'group_norm', 'hardsigmoid', 'layer_norm', 'leaky_relu', 'linear', 'log_softmax', 'matmul', 'relu', 'reshape', 'resize', 'rms_norm', 'sigmoid', 'silu', 'softmax', 'tanh']

_ops: Ops
hswish = _ops.hswish
conv2d = _ops.conv2d
pad = _ops.pad
max_pool2d = _ops.max_pool2d
batch_norm = _ops.batch_norm
inplace_abn = _ops.inplace_abn
add = _ops.add
attention = _ops.attention
avg_pool2d = _ops.avg_pool2d
concat = _ops.concat
conv_transpose2d = _ops.conv_transpose2d
cross_entropy = _ops.cross_entropy
elu = _ops.elu
embedding = _ops.embedding
gelu = _ops.gelu
global_avg_pool2d = _ops.global_avg_pool2d
group_norm = _ops.group_norm
hardsigmoid = _ops.hardsigmoid
layer_norm = _ops.layer_norm
leaky_relu = _ops.leaky_relu
linear = _ops.linear
log_softmax = _ops.log_softmax
matmul = _ops.matmul
relu = _ops.relu
reshape = _ops.reshape
resize = _ops.resize
rms_norm = _ops.rms_norm
sigmoid = _ops.sigmoid
silu = _ops.silu
softmax = _ops.softmax
tanh = _ops.tanh
