"""A saved program that holds our kernels needs `load()` before it is loaded."""

from opspec_paddle.native.shim import load as load
