"""Correct backends with a `vjp`, a compiler that fuses, a cache, or no fixed order of summation."""

import weakref
from dataclasses import dataclass

import numpy as np

from opspec.ops import OPS
from support.plain import Plain


@dataclass(eq=False)
class Node:
    """A tensor that is not computed yet: an input, or one output of an op."""

    op: str | None = None
    inputs: tuple = ()
    attrs: dict | None = None
    slot: int | None = None


def traced(name):
    def method(self, *tensors, **attrs):
        if not any(isinstance(tensor, Node) for tensor in tensors):
            return getattr(Plain, name)(self, *tensors, **attrs)
        if not OPS[name].state:
            return Node(name, tensors, attrs)
        given = enumerate((True, *tensors[3:]))
        return tuple(None if x is None else Node(name, tensors, attrs, i) for i, x in given)

    return method


class Tracing(Plain):
    """Its `vjp` walks the graph that its ops record."""

    def evaluate(self, node, known):
        if not isinstance(node, Node):
            return node
        if node not in known:
            inputs = [self.evaluate(x, known) for x in node.inputs]
            result = getattr(self, node.op)(*inputs, **node.attrs)
            known[node] = result if node.slot is None else result[node.slot]
        return known[node]

    def vjp(self, function, inputs, grad):
        leaves = [Node() for _ in inputs]
        known = dict(zip(leaves, inputs, strict=True))
        y = function(*leaves)
        self.evaluate(y, known)
        found = {y: grad}
        for node in (node for node in list(known)[::-1] if node.op and node in found):
            needed = [isinstance(x, Node) for x in node.inputs]
            tensors = [self.evaluate(x, known) for x in node.inputs]
            parts = self.pull(node.op, needed, found[node], *tensors, **node.attrs)
            for x, part in zip(node.inputs, parts, strict=False):
                if isinstance(x, Node):
                    found[x] = found[x] + part if x in found else part
        return [found[leaf] for leaf in leaves]

    def pull(self, op, needed, *tensors, **attrs):
        return getattr(Plain, f"{op}_grad")(self, *tensors, **attrs)


for _name in OPS.own:
    setattr(Tracing, _name, traced(_name))


class Fusing(Tracing):
    """Folds zero padding and eval-mode batch norm into a convolution's rounded weights."""

    def compile(self, function):
        graphs = {}

        def run(*tensors):
            key = self.key(tensors)
            if key not in graphs:
                leaves = [Node() for _ in tensors]
                graphs[key] = leaves, function(*leaves), tensors
            leaves, result, example = graphs[key]
            if any(isinstance(tensor, Node) for tensor in tensors):
                return self.inlined(result, dict(zip(leaves, tensors, strict=True)))
            known = dict(zip(leaves, self.fitted(tensors, example), strict=True))
            if isinstance(result, tuple):
                return tuple(self.fused(node, known) for node in result)
            return self.fused(result, known)

        return run

    def inlined(self, node, known):
        if isinstance(node, tuple):
            return tuple(self.inlined(one, known) for one in node)
        if isinstance(node, Node) and node not in known:
            known[node] = Node(node.op, self.inlined(node.inputs, known), node.attrs, node.slot)
        return known[node] if isinstance(node, Node) else node

    def key(self, tensors):
        return None

    def fitted(self, tensors, example):
        return tensors

    def fused(self, node, known):
        if node is None or node in known:
            return known.get(node)
        first = node.inputs[0]
        rule = getattr(self, f"fuse_{first.op}_{node.op}", None)
        result = None
        if rule and not node.slot:
            inner = [self.fused(x, known) for x in first.inputs]
            outer = [self.fused(x, known) for x in node.inputs[1:]]
            result = rule(inner, first.attrs, outer, node.attrs)
        if result is None:
            result = getattr(self, node.op)(
                *[self.fused(x, known) for x in node.inputs], **node.attrs
            )
            result = result if node.slot is None else result[node.slot]
        known[node] = result
        return result

    def foldable(self, pad):
        return pad["mode"] == "constant" and pad["value"] == 0 and np.min(pad["widths"]) >= 0

    def merged(self, widths, padding):
        return np.add(widths, padding)

    def padding(self, pad, attrs):
        widths = pad["widths"][2:] if attrs["layout"] == "NCHW" else pad["widths"][1:3]
        if self.foldable(pad) and np.sum(np.abs(widths)) == np.sum(np.abs(pad["widths"])):
            return attrs | {"padding": tuple(map(tuple, self.merged(widths, attrs["padding"])))}
        return None

    def fuse_pad_conv2d(self, inner, pad, outer, attrs):
        attrs = self.padding(pad, attrs)
        return attrs and self.conv2d(*inner, *outer, **attrs)

    def folds(self, norm):
        return not norm["training"]

    def gain(self, scale, variance, eps):
        return scale / np.sqrt(variance + eps)

    def folded_bias(self, bias, mean, gain):
        return (bias - mean) * gain

    def fuse_conv2d_batch_norm(self, inner, attrs, outer, norm):
        if not self.folds(norm):
            return None
        x, weight, bias = inner
        scale, offset, mean, variance = map(self.read, outer)
        gain = self.gain(1 if scale is None else scale, variance, norm["eps"])
        bias = self.folded_bias(0 if bias is None else self.read(bias), mean, gain)
        bias = bias + (0 if offset is None else offset)
        weight = self.read(weight) * gain[:, None, None, None]
        return self.conv2d(x, weight.astype(x.dtype), bias.astype(x.dtype), **attrs)


class WideBetweenStages(Fusing):
    """Keeps float32 between a compiled function's ops, and rounds only what it returns."""

    def compile(self, function):
        run = super().compile(function)

        def wide(*tensors):
            if any(isinstance(tensor, Node) for tensor in tensors):
                return run(*tensors)
            result = run(*map(self.read, tensors))
            if not isinstance(result, tuple):
                return result.astype(tensors[0].dtype)
            likes = (tensors[0], tensors[-1], tensors[-1])
            return tuple(
                r if r is None else r.astype(x.dtype) for r, x in zip(result, likes, strict=True)
            )

        return wide


for _name in OPS.own:  # this compiler cannot trace them
    setattr(Fusing, f"{_name}_grad", None)


class Caching(Plain):
    """Keeps a packed copy of each weight, and looks at every element before it trusts that."""

    def __init__(self):
        self.packed = {}

    def fingerprint(self, tensor):
        return tensor.tobytes()

    def cached(self, tensor, beside=None):
        owner = tensor if beside is None else beside
        key = id(owner), self.fingerprint(owner)
        if key not in self.packed:
            self.packed[key] = tensor.copy()
            weakref.finalize(owner, self.packed.pop, key)
        return self.packed[key]

    def linear(self, x, weight, bias):
        return super().linear(x, self.cached(weight), bias)


class Box:
    def __init__(self, array):
        self.array = array


class Boxed(Caching):
    """Its tensors are private copies that never change, so their identity is a sound key."""

    def from_numpy(self, array):
        return Box(np.array(array))

    def to_numpy(self, tensor):
        return tensor.array

    def fingerprint(self, tensor):
        return None

    def weight(self, box):
        return self.cached(box.array, beside=box)

    def linear(self, x, weight, bias):
        return Box(Plain.linear(self, x.array, self.weight(weight), bias and bias.array))

    linear_grad = None


class Shuffling(Plain):
    """Sums in another order in every call."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def total(self, x, axis):
        axes = np.atleast_1d(axis)
        order = self.rng.permutation(x.shape[axes[-1]])
        return x.take(order, axes[-1]).sum(axis, keepdims=True)
