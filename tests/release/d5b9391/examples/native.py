import numpy as np
import opspec
import opspec_native

ops = opspec.load("native")  # or "torch-native", "paddle-native", "jax-native"
y = ops.hswish(np.linspace(-4, 4, 9, dtype=np.float32))

opspec_native.set_num_threads(opspec_native.get_num_threads())
print(opspec_native.info())  # target, available_targets, threads, cuda
