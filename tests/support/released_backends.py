"""Correct backends that take exactly the arguments that the release passed to each method."""

import opspec
from support.released import SAMPLES, read_json

METHODS = read_json(SAMPLES / "methods.json")
REFERENCE = opspec.load("numpy")


def compute(name, *tensors, **attrs):
    got = {"positional": len(tensors), "keywords": sorted(attrs)}
    assert got == METHODS[name], f"{name} got {got}"
    if name.endswith("_grad"):
        return REFERENCE.gradients(name.removesuffix("_grad"), *tensors, **attrs)
    return getattr(REFERENCE, name)(*tensors, **attrs)


class Listing(opspec.Backend):
    """Each method names its parameters, with no defaults."""

    name = "listing"
    dtypes = ("float32",)


class Forwarding(opspec.Backend):
    """Each method takes `**attrs`, and hands them to a kernel that knows only the old ones."""

    name = "forwarding"
    dtypes = ("float32",)


def listing(name, positional, keywords):
    tensors = [f"tensor{number}" for number in range(positional)]
    parameters = ", ".join([*tensors, *(["*", *keywords] if keywords else [])])
    arguments = ", ".join([*tensors, *(f"{key}={key}" for key in keywords)])
    return eval(f"lambda self, {parameters}: compute({name!r}, {arguments})")


def forwarding(name):
    return lambda self, *tensors, **attrs: compute(name, *tensors, **attrs)


for method, entry in METHODS.items():
    setattr(Listing, method, listing(method, **entry))
    setattr(Forwarding, method, forwarding(method))
