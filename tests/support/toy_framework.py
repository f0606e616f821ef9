"""A framework that opspec has never heard of, with its adapter."""

import numpy as np

import opspec
from opspec.runtime.frameworks import Framework, framework_of


class Tensor:
    def __init__(self, data):
        self.data = data


class Toy(Framework):
    name = "toy"
    tensor_types = (Tensor,)

    def is_traced(self, tensor):
        return tensor.data is None

    def read(self, tensor):
        return tensor.data


class Backend(opspec.Backend):
    name = framework = "toy"
    dtypes = ("float32",)

    def from_numpy(self, array):
        return Tensor(array)

    def to_numpy(self, tensor):
        return tensor.data

    def relu(self, x):
        assert framework_of(x) == "toy"
        return Tensor(np.maximum(x.data, 0))


FRAMEWORK = Toy()
