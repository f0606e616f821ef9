"""What an op's declaration is made of. docs/extending.md shows how to declare one."""

from opspec.spec.inputs import Autocast, Input, Role
from opspec.spec.op import Op, TensorInfo
from opspec.spec.rounding import Precision

__all__ = ["Autocast", "Input", "Op", "Precision", "Role", "TensorInfo"]
