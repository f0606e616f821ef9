"""Tensors, devices, autodiff and graph modes, and the backends that are built on them."""
