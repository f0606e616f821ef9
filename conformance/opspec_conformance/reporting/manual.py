"""The ops' manual, drawn from their declarations. `python -m` this module prints docs/ops.md."""

import inspect

from opspec.ops import OPS
from opspec.primitives import PRIMITIVES
from opspec.spec.op import Op

_INTRODUCTION = """\
# The ops

<!-- Generated from opspec/ops/ by `make docs`. -->

Call an op as `opspec.conv2d(...)`, where the backend follows the tensor's type, or as a method of
what `opspec.load` returns. `opspec show OP` prints one section of this page. A broken rule raises
`opspec.SpecError`, with the same text on every backend and the rule's id at its end.

The six main ops come first. They have [native kernels](native.md) too. The last section lists the
[primitives](#primitives), the smaller steps into which a [recorded model](recording.md) is broken down.

Each input has a role. An *activation* flows through a model and a *parameter* is learnt; both have
gradients. *State* is returned anew after the result. An *index* holds integers that select.

```python
import numpy as np
import opspec

x = np.array([[[[1, 2, 3, 4]]]], np.float32)
w = np.array([[[[1, 10, 100]]]], np.float32)
assert opspec.conv2d(x, w, stride=2, padding="same").ravel().tolist() == [321, 43]

ops = opspec.load("numpy")  # or "torch", "paddle", "jax", "native", ...


def loss(parameters, x):
    return ops.conv2d(x, parameters["w"]).sum()


def step(parameters, x):
    value, gradients = ops.value_and_grad(loss)(parameters, x)
    return value, ops.sgd_step(parameters, gradients, lr=0.1)[0]


value, parameters = ops.compile(step)({"w": ops.from_numpy(w)}, ops.from_numpy(x))
```

| Method of `ops` | Meaning |
|---|---|
| `value_and_grad(fn)` | Differentiates by the first argument, a dict of tensors. If `fn` returns a tuple, the loss comes first and the rest passes through. |
| `gradients(op, grad, ...)` | One op's gradients for an incoming `grad`. |
| `compile(fn, mode=None)` | Graph mode: `aot_eager` (default), `export` or `inductor` in torch, `static` (default) or `to_static` in Paddle, `jit` in JAX. `numpy` and `native` have none, and return `fn`. |
| `sgd_step(parameters, gradients, velocity=None, *, lr, momentum, weight_decay, nesterov)` | One step of `torch.optim.SGD`. Returns the new parameters and velocity. |

## What holds for every op

- The dtypes are float16, bfloat16, float32 and float64. A gradient has its input's dtype.
- Sums are held in at least float32, in any order. NaN propagates. Subnormals may flush to zero.
- Inputs may have any strides, and stay unchanged except for `inplace_abn`'s `x`.
- An empty batch is valid outside training-mode normalisation, and its parameter gradients are 0.
- `layout="NHWC"` puts the channels on the last axis.
- While tracing, the batch size may be unknown, and the rules that need it are skipped.
- Unspecified, so that any value passes: the sign of a zero; a result whose terms (squares, for a variance) overflow the
  summing type when added in magnitude; a gradient element in which a non-finite value meets a zero
  slope, padding or an unselected position.
"""  # noqa: E501

_PRIMITIVES = """\
## Primitives

A primitive is a small operation, such as a product or a transpose. Each has a reference, a bound
and gradients, so a [recorded model](recording.md) can hold layers that are none of the ops. No
backend implements one, and `opspec check` has no cases for them. `opspec show NAME` prints the
rules. To judge a result of your own, use `opspec compare --op NAME --actual FILE`, or:

```python
from opspec_conformance import assert_conforms

x = np.float32([[0.1, 0.2, 0.3]])
assert_conforms("mul", x * 0.1, x, 0.1)
assert_conforms("cumsum", np.cumsum(x, 1), x, axis=1)
```

The operands of an elementwise primitive broadcast, and may be Python numbers. Results that are
integers or booleans are exact.

| Primitive | Takes | Meaning |
|---|---|---|
"""


def call_form(op: Op) -> str:
    parameters = [p.replace(annotation=p.empty) for p in op.signature.parameters.values()]
    return f"{op.name}{inspect.Signature(parameters)}"


def description(op: Op) -> str:
    """An op's call, semantics, arguments and rules, as Markdown."""
    roles = {item.name: f" ({item.role})" for item in op.takes}
    arguments = "".join(f"- `{x}`{roles.get(x, '')}: {line}\n" for x, line in op.about.items())
    rules = "".join(f"- `{op.name}.{rule}`: {text}\n" for rule, text in op.all_rules.items())
    return (
        f"{call_form(op)}\n\n{inspect.getdoc(op)}\n\nArguments:\n\n{arguments}\nRules:\n\n{rules}"
    )


def _primitives() -> str:
    return _PRIMITIVES + "".join(
        f"| `{call_form(op)}` | {op.kinds.text} | {' '.join(str(inspect.getdoc(op)).split())} |\n"
        for op in PRIMITIVES.values()
    )


def page() -> str:
    sections = (f"## {op.name}\n\n    {description(op)}" for op in OPS.own.values())
    return "\n".join([_INTRODUCTION, *sections, _primitives()])


if __name__ == "__main__":
    print(page(), end="")
