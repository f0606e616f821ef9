"""Which layer feeds which in a model, for the converter. It runs no layer."""

import copy
import inspect
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import fx, nn
from torch.utils._pytree import tree_leaves

from opspec_torch.layers import ABN, BatchNorm2d, HSwish

_UPDATES = ("iadd", "isub", "imul", "itruediv", "ipow", "setitem")
# These may return their input's memory, so a change to their result is a change to it.
_ALIASING_LAYERS = (nn.Identity, nn.Flatten, nn.Unflatten)
_ALIASING_CALLS = {
    *("view", "view_as", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze"),
    *("contiguous", "to", "float", "getitem", "chunk", "split", "narrow"),
}


class _Proxy(fx.Proxy):
    """Tells `y += z` from `y = y + z`, which fx's own proxy does not."""


def _recorded(name: str) -> Any:
    def update(self: _Proxy, *others: Any) -> Any:
        function = getattr(operator, name)
        return self.tracer.create_proxy("call_function", function, (self, *others), {})

    return update


for _name in _UPDATES:
    setattr(_Proxy, f"__{_name}__", _recorded(_name))


class _Tracer(fx.Tracer):
    def __init__(self, opaque: dict[str, str]) -> None:
        super().__init__()
        self.opaque = opaque
        self.inside = [""]  # after an exception, it ends with the module that raised

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        known = isinstance(m, (ABN, BatchNorm2d, HSwish, nn.Identity))
        name = module_qualified_name
        return known or name in self.opaque or super().is_leaf_module(m, name)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        self.inside.append(self.path_of_module(m))
        result = super().call_module(m, forward, args, kwargs)
        self.inside.pop()
        return result


class Dataflow:
    """A model's graphs in training and eval mode, with and without its optional arguments.

    calls   each layer's nodes, by the layer's name
    read    the names of the parameters that a forward method reads itself
    opaque  why a module's forward cannot be followed, by its name; "" is the model
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.opaque: dict[str, str] = {}
        nodes = None
        while nodes is None:
            nodes = [] if "" in self.opaque else self._trace()
        self.read = {str(node.target) for node in nodes if node.op == "get_attr"}
        self.calls: dict[str, list[fx.Node]] = defaultdict(list)
        for node in nodes:
            if node.op == "call_module":
                self.calls[str(node.target)].append(node)

    def _trace(self) -> list[fx.Node] | None:
        """Every graph's nodes, or None after finding one more opaque module."""
        tracer = _Tracer(self.opaque)
        nodes: list[fx.Node] = []
        try:
            parameters = inspect.signature(self.model.forward).parameters.values()
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            for given in [None, defaults] if defaults else [None]:
                for training in (True, False):
                    tracer = _Tracer(self.opaque)
                    stand_in = _stand_in(self.model).train(training)
                    graph = tracer.trace(stand_in, given)
                    graph.output(tuple(_stored_nodes(stand_in)))
                    nodes += graph.nodes
        except Exception as error:  # a forward method may raise anything when it meets a proxy
            culprit = next(name for name in reversed(tracer.inside) if name not in self.opaque)
            self.opaque[culprit] = f"{type(error).__name__}: {error}".splitlines()[0]
            return None
        return nodes

    def layer(self, node: Any) -> nn.Module | None:
        """The layer that a node calls, if it calls one."""
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return self.model.get_submodule(node.target) if is_call else None

    def may_change(self, node: fx.Node) -> bool:
        """Whether something later is seen to write to a node's result."""
        for user in node.users:
            layer = self.layer(user)
            name = "" if layer is not None else getattr(user.target, "__name__", str(user.target))
            is_first = bool(user.args) and user.args[0] is node
            writes = name in _UPDATES or (name.endswith("_") and not name.startswith("_"))
            writes = writes or user.kwargs.get("inplace") or getattr(layer, "inplace", False)
            aliases = name in _ALIASING_CALLS or isinstance(layer, _ALIASING_LAYERS)
            if is_first and (writes or (aliases and self.may_change(user))):
                return True
        return False


def _stand_in(model: nn.Module) -> nn.Module:
    """A copy to trace, as a forward method may change its module. Parameters are not copied."""
    shared: list[Any] = list(model.parameters())
    shared += [m.process_group for m in model.modules() if isinstance(m, nn.SyncBatchNorm)]
    return copy.deepcopy(model, {id(item): item for item in shared})


def _stored_nodes(model: nn.Module) -> Iterator[fx.Node]:
    """What forward methods left in attributes, which is as good as returned."""
    for module in model.modules():
        for value in tree_leaves(list(vars(module).values())):
            if isinstance(value, fx.Proxy):
                yield value.node
