"""An out-of-tree torch device with one op, which keeps its tensors' data in CPU tensors."""

import torch

LIBRARY = torch.library.Library("aten", "IMPL")


def empty(size, *_, dtype=None, **__):
    return torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)


def copy(source, target, non_blocking=False):
    data = getattr(source, "held", source)
    if target.is_cpu:
        return target.copy_(data)
    target.held = data.clone()
    return target


def relu(x):
    return copy(x.held.relu(), empty(x.shape, dtype=x.dtype))


def autoload():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("toy")
    kernels = {"empty.memory_format": empty, "empty_strided": empty, "_copy_from": copy}
    for name, kernel in (kernels | {"relu": relu}).items():
        LIBRARY.impl(name, kernel, "PrivateUse1")
