"""What a graph mode that takes and returns only tensors needs."""

from collections.abc import Callable, Sequence
from typing import Any

from opspec.runtime.frameworks import framework_of
from opspec.runtime.trees import leaves, tree_map, with_leaves


class FlatCall:
    """A call with nested arguments, seen as a function of a flat list of tensors."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function = function
        arguments = (args, kwargs)
        self.tensors = [leaf for leaf in leaves(arguments) if framework_of(leaf) is not None]
        self._arguments = tree_map(_without_tensor, arguments)
        self._result: Any = None

    def key(self) -> str:
        """All of the call but its tensors: a graph serves calls that agree on this."""
        return repr(self._arguments)

    def __call__(self, *tensors: Any) -> list[Any]:
        args, kwargs = _with_tensors(self._arguments, tensors)
        result = self.function(*args, **kwargs)
        self._result = tree_map(_without_tensor, result)
        return [leaf for leaf in leaves(result) if framework_of(leaf) is not None]

    def result(self, tensors: Sequence[Any]) -> Any:
        """The last traced result, holding these tensors."""
        return _with_tensors(self._result, tensors)


def _without_tensor(leaf: Any) -> Any:
    return leaf if framework_of(leaf) is None else ...


def _with_tensors(tree: Any, tensors: Sequence[Any]) -> Any:
    remaining = iter(tensors)
    return with_leaves(tree, [next(remaining) if leaf is ... else leaf for leaf in leaves(tree)])
